//! When a change reaches a whole fleet, every session asks the database the same thing. Here they share one statement.

use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use super::shared::shutting_down;
use crate::{error::CallError, service::Service};

/// The sessions of one batch go on while the database works on the next.
const MOST_IN_A_BATCH: usize = 500;

struct Job<In, Out> {
    input: In,
    reply: oneshot::Sender<Result<Out, Status>>,
}

pub struct Batch<In, Out> {
    /// Each session waits for its answer, which bounds the queue.
    queue: mpsc::UnboundedSender<Job<In, Out>>,
}

impl<In: Send + 'static, Out: Send + 'static> Batch<In, Out> {
    /// All that is submitted during one call of `work` goes into the next. `work` answers in the order of its inputs.
    pub fn new<Work>(work: impl Fn(Vec<In>) -> Work + Send + 'static) -> Self
    where
        Work: Future<Output = sqlx::Result<Vec<Out>>> + Send,
    {
        let (queue, mut queued) = mpsc::unbounded_channel::<Job<In, Out>>();
        tokio::spawn(async move {
            let mut jobs = vec![];
            while queued.recv_many(&mut jobs, MOST_IN_A_BATCH).await > 0 {
                let (inputs, replies): (Vec<_>, Vec<_>) = jobs.drain(..).map(|job| (job.input, job.reply)).unzip();
                match work(inputs).await {
                    Ok(outputs) => {
                        for (reply, output) in replies.into_iter().zip(outputs) {
                            let _ = reply.send(Ok(output));
                        }
                    }
                    Err(error) => {
                        let status = Status::from(CallError::from(error));
                        for reply in replies {
                            let _ = reply.send(Err(status.clone()));
                        }
                    }
                }
            }
        });
        Self { queue }
    }

    /// Works as [`Self::new`] does, and gives `work` the service.
    pub fn on<Work>(service: &Service, work: impl Fn(Service, Vec<In>) -> Work + Send + 'static) -> Self
    where
        Work: Future<Output = sqlx::Result<Vec<Out>>> + Send,
    {
        let service = service.clone();
        Self::new(move |inputs| work(service.clone(), inputs))
    }

    pub async fn submit(&self, input: In) -> Result<Out, Status> {
        let (reply, output) = oneshot::channel();
        let _ = self.queue.send(Job { input, reply });
        output.await.unwrap_or_else(|_| Err(shutting_down()))
    }
}
