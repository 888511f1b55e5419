//! What was read from kubelets, until the hub has stored it. It is bounded, however long the hub is away.

use std::{collections::VecDeque, convert::Infallible};

use parking_lot::Mutex;
use shipshape_core::usage::RaiseLevels;
use shipshape_proto::v1::{StartupNeed, UsageRequest};
use tokio::sync::Notify;

use super::{
    hold::{Hold, Outgoing, Pace},
    series::{SeriesKey, SeriesSet},
};
use crate::link::Link;

/// 40 bytes for five minutes of a container in one pod, so about 34 hours of 1,000 of those.
const MOST_BYTES: usize = 16 << 20;
/// About 200 bytes each.
const MOST_STARTUPS: usize = 10_000;
const STARTUPS_IN_A_BATCH: usize = 1000;

/// It outlasts a term as the leader, so that a replica can hand over what it has sampled.
#[derive(Default)]
pub struct Unsent {
    contents: Mutex<Contents>,
    filled: Notify,
    acknowledged: Notify,
}

#[derive(Default)]
struct Contents {
    hold: Hold,
    outgoing: Outgoing,
    startups: VecDeque<StartupNeed>,
    /// The batch that the hub has yet to answer.
    sending: Option<UsageRequest>,
    has_overflowed: bool,
}

impl Contents {
    /// Start-up needs go after the samples, because the hub keeps only those of containers that it knows.
    fn take_batch(&mut self) -> Option<UsageRequest> {
        let outgoing = &mut self.outgoing;
        if let Some(raises) = outgoing.take_raises() {
            return Some(raises);
        }
        let samples = outgoing.take_due().or_else(|| outgoing.take_early());
        if !outgoing.is_empty() || self.startups.is_empty() {
            return samples;
        }
        let count = self.startups.len().min(STARTUPS_IN_A_BATCH);
        Some(UsageRequest { startups: self.startups.drain(..count).collect(), ..samples.unwrap_or_default() })
    }
}

impl Unsent {
    /// Takes the samples of the round at `now`, in Unix seconds. Returns whether any call for a raise.
    pub(super) fn push(
        &self,
        round: SeriesSet,
        now: i64,
        pace: Pace,
        levels_of: impl Fn(&SeriesKey) -> Option<RaiseLevels>,
    ) -> bool {
        let contents = &mut *self.contents.lock();
        contents.hold.pass(round, now, pace, levels_of, &mut contents.outgoing);
        let has_dropped = contents.outgoing.due.shrink_to(MOST_BYTES);
        if has_dropped && !contents.has_overflowed {
            contents.has_overflowed = true;
            tracing::warn!("the hub has been away for so long that the oldest usage is being dropped");
        }
        self.filled.notify_one();
        !contents.outgoing.raises.is_empty()
    }

    pub(super) fn push_startups(&self, needs: Vec<StartupNeed>) {
        let mut contents = self.contents.lock();
        contents.startups.extend(needs);
        let excess = contents.startups.len().saturating_sub(MOST_STARTUPS);
        contents.startups.drain(..excess);
        self.filled.notify_one();
    }

    pub(super) async fn upload(&self, link: &Link) -> Infallible {
        link.upload_usage(|mut stream| async move {
            loop {
                stream.send(self.next().await).await?;
                self.acknowledge();
            }
        })
        .await
    }

    /// Sends everything, without waiting for the slot's end. It opens no stream if there is nothing to send.
    pub(super) async fn hand_over(&self, link: &Link) {
        self.release_all();
        let drained = async {
            while !self.is_drained() {
                self.acknowledged.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = drained => {}
            never = self.upload(link) => match never {},
        }
    }

    fn release_all(&self) {
        let contents = &mut *self.contents.lock();
        contents.hold.release_all(&mut contents.outgoing);
    }

    fn is_drained(&self) -> bool {
        let contents = self.contents.lock();
        contents.sending.is_none() && contents.outgoing.is_empty() && contents.startups.is_empty()
    }

    /// Waits for a batch. It is the same one until [`Self::acknowledge`].
    async fn next(&self) -> UsageRequest {
        loop {
            {
                let mut contents = self.contents.lock();
                if contents.sending.is_none() {
                    contents.sending = contents.take_batch();
                }
                if let Some(batch) = &contents.sending {
                    return batch.clone();
                }
            }
            self.filled.notified().await;
        }
    }

    fn acknowledge(&self) {
        let mut contents = self.contents.lock();
        contents.sending = None;
        contents.has_overflowed = false;
        self.acknowledged.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use shipshape_core::usage::SLOT_SECONDS;

    use super::*;
    use crate::usage::{
        hold::tests::LEVELS,
        series::tests::{key, sample},
    };

    fn push(unsent: &Unsent, pace: Pace, key: SeriesKey, at: i64, millicores: u32) -> bool {
        let mut round = SeriesSet::default();
        round.add(key, vec![sample(1, at, millicores)]);
        unsent.push(round, at, pace, |_| Some(LEVELS))
    }

    #[tokio::test]
    async fn the_oldest_usage_makes_room_and_an_unanswered_batch_is_kept() {
        let unsent = Unsent::default();
        let mebibyte = "x".repeat(1 << 20);
        for slot in 10..40 {
            let key =
                SeriesKey { namespace: "default".into(), workload: mebibyte.clone(), container: slot.to_string() };
            push(&unsent, Pace::EachRound, key, slot * SLOT_SECONDS, 1);
        }
        let next = async || unsent.next().await.series.into_iter().map(|series| series.container).collect::<Vec<_>>();
        assert_eq!([next().await, next().await], [["25"], ["25"]]);
        unsent.acknowledge();
        assert_eq!(next().await, ["26"]);
    }

    #[tokio::test]
    async fn a_start_up_need_waits_for_the_samples_before_it() {
        let unsent = Unsent::default();
        for container in ["first", "second"] {
            let key = SeriesKey { namespace: "n".into(), workload: "x".repeat(1 << 20), container: container.into() };
            push(&unsent, Pace::EachRound, key, 0, 1);
        }
        unsent.push_startups(vec![StartupNeed::default()]);
        assert!(unsent.next().await.startups.is_empty());
        unsent.acknowledge();
        assert_eq!(unsent.next().await.startups.len(), 1);
    }

    #[tokio::test]
    async fn a_raise_goes_ahead_of_a_backlog_and_a_hand_over_sends_the_slot_in_progress() {
        let unsent = Unsent::default();
        assert!(!push(&unsent, Pace::EachSlot, key(), 299, 50));
        assert!(push(&unsent, Pace::EachSlot, key(), 329, 500));

        unsent.release_all();

        let mut sent = vec![];
        while !unsent.is_drained() {
            let mut upload = unsent.next().await;
            sent.push((upload.calls_for_raise, upload.series.remove(0).unix_seconds));
            unsent.acknowledge();
        }
        assert_eq!(sent, [(true, vec![299, 329]), (false, vec![299]), (false, vec![299, 329])]);
    }
}
