//! The order in which new connections get their handshakes.
//!
//! After a restart a whole fleet connects at once, and its handshakes take seconds. An operator who comes meanwhile with
//! a halt must not wait for them all, so the newest connection goes first.

use std::{collections::VecDeque, future::ready, time::Duration};

use futures::{
    Stream, StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::time::Instant;

const MOST_RUNNING: usize = 4096;
const MOST_WAITING: usize = 16_384;
/// A peer gives up after 10 s, so a handshake that started later than this would probably be wasted.
const LONGEST_WAIT: Duration = Duration::from_secs(8);

struct Waiting<Connection> {
    connection: Connection,
    since: Instant,
}

struct Queue<Arrivals: Stream, Start, Handshake> {
    arrivals: Arrivals,
    start: Start,
    /// The oldest is at the front.
    waiting: VecDeque<Waiting<Arrivals::Item>>,
    running: FuturesUnordered<Handshake>,
}

/// Yields the outcome of each handshake. One starts only when none of those that run can go on.
pub fn newest_first<Arrivals: Stream + Unpin, Handshake: Future>(
    arrivals: Arrivals,
    start: impl Fn(Arrivals::Item) -> Handshake,
) -> impl Stream<Item = Handshake::Output> {
    let queue = Queue { arrivals, start, waiting: VecDeque::new(), running: FuturesUnordered::new() };
    stream::unfold(queue, |mut queue| async move { Some((queue.next_outcome().await?, queue)) })
}

impl<Arrivals, Start, Handshake> Queue<Arrivals, Start, Handshake>
where
    Arrivals: Stream + Unpin,
    Start: Fn(Arrivals::Item) -> Handshake,
    Handshake: Future,
{
    async fn next_outcome(&mut self) -> Option<Handshake::Output> {
        loop {
            let given_up = self.waiting.partition_point(|waiting| waiting.since.elapsed() > LONGEST_WAIT);
            self.waiting.drain(..given_up);
            tokio::select! {
                biased;
                Some(outcome) = self.running.next() => return Some(outcome),
                Some(connection) = self.arrivals.next(), if self.waiting.len() < MOST_WAITING => {
                    self.waiting.push_back(Waiting { connection, since: Instant::now() });
                }
                () = ready(()), if !self.waiting.is_empty() && self.running.len() < MOST_RUNNING => {
                    self.running.extend(self.waiting.pop_back().map(|newest| (self.start)(newest.connection)));
                }
                else => return None,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::channel::mpsc;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_newcomer_overtakes_a_crowd_and_whoever_has_given_up_is_dropped() {
        let (arrive, arrivals) = mpsc::unbounded();
        let mut served = Box::pin(newest_first(arrivals, ready));
        for name in ["first", "second", "third"] {
            arrive.unbounded_send(name).unwrap();
        }
        assert_eq!(served.next().await, Some("third"));
        arrive.unbounded_send("operator").unwrap();
        assert_eq!(served.next().await, Some("operator"));
        assert_eq!(served.next().await, Some("second"));

        tokio::time::advance(2 * LONGEST_WAIT).await;
        drop(arrive);
        assert_eq!(served.next().await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_handshake_holds_up_no_other() {
        let handshake = |seconds: u64| async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            seconds
        };
        let served: Vec<u64> = newest_first(stream::iter([2, 1, 9]), handshake).collect().await;
        assert_eq!(served, [1, 2, 9]);
    }
}
