//! The life of one replica: it starts up, and then stands by or leads until it is shut down.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use crate::{
    authors,
    cluster::{self, Watches},
    config::Config,
    error::Error,
    executor::{self, Executor},
    leaving::{Leaving, leave_rabbitmq},
    link::{Leader, Link},
    monitor,
    permits::Permits,
    questions::Respondent,
    rabbitmq,
    rightsizing::{self, Inventory},
    task::boxed,
    usage, volumes, webhook,
    wiring::Agent,
};

/// At the end of a term, calls that are in flight get this long to finish.
const CALLS_END_WITHIN: Duration = Duration::from_secs(5);

/// Runs an agent until `shutdown`.
pub async fn run(config: Config, shutdown: CancellationToken) -> Result<(), Error> {
    shipshape_transport::crypto();
    if let Some(address) = &config.hub {
        shipshape_transport::endpoint(address, [0; 32], None)?;
    }
    usage::check(&config)?;
    let http_listener = monitor::bind(config.http_listen, "--http-listen").await?;
    let webhook_address = config.webhook.as_ref().map(|webhook| webhook.listen);
    let webhook_listener = monitor::bind(webhook_address, "--webhook-listen").await?;
    let agent = Agent::open(config).await?;
    // In this task, each write would wake all that the replica does.
    let journal = agent.journal.clone();
    let writer = spawn(async move { journal.write().await });
    tokio::select! {
        result = boxed(|| serve(&agent, webhook_listener, &shutdown)) => result,
        error = monitor::serve(http_listener, agent.monitor_context()) => Err(error),
        Err(panicked) = writer => std::panic::resume_unwind(panicked.into_panic()),
    }
}

async fn serve(
    agent: &Agent,
    webhook_listener: Option<TcpListener>,
    shutdown: &CancellationToken,
) -> Result<(), Error> {
    let Some(started) = shutdown.run_until_cancelled(boxed(|| start_up(agent, webhook_listener))).await else {
        return Ok(());
    };
    let Started { cluster_uid, webhooks: _webhooks } = started?;
    agent.metrics.set_ready();

    let link = agent.link(cluster_uid);
    let replica = Replica { agent, link: link.as_ref(), shutdown };
    tokio::select! {
        result = replica.run() => result,
        never = replica.empty_journal() => match never {},
    }
}

struct Started {
    cluster_uid: String,
    /// The task that serves the webhooks, if the agent has any.
    webhooks: Option<AbortOnDropHandle<()>>,
}

/// Does all that must be so before the replica says that it is ready.
async fn start_up(agent: &Agent, webhook_listener: Option<TcpListener>) -> Result<Started, Error> {
    let cluster_uid = cluster::install(&agent.api, &agent.config).await?;
    agent.journal.bind(&cluster_uid).await.map_err(Error::journal(&agent.config.state_dir))?;
    boxed(|| authors::prepare(&agent.authors)).await?;
    let server = webhook::Server::prepare(&Arc::new(agent.webhook_context()), webhook_listener).await?;
    Ok(Started { cluster_uid, webhooks: server.map(|server| spawn(server.run())) })
}

fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(work.in_current_span()))
}

struct Replica<'a> {
    agent: &'a Agent,
    /// `None` if the agent has no hub.
    link: Option<&'a Link>,
    shutdown: &'a CancellationToken,
}

impl Replica<'_> {
    async fn run(&self) -> Result<(), Error> {
        let agent = self.agent;
        let usage = agent.usage_context();
        // The Lease has a task of its own, so that a renewal does not wait for each of the controllers in turn.
        let lease = agent.lease.clone();
        let mut renewals = spawn(async move { lease.keep().await });
        let result = tokio::select! {
            result = self.serve_terms() => result,
            ended = &mut renewals => match ended {
                Ok(error) => Err(error),
                Err(panicked) => std::panic::resume_unwind(panicked.into_panic()),
            },
            rival = agent.lease.rival(), if agent.config.alone => Err(Error::Rival(rival)),
            never = executor::settle(&agent.api, &agent.journal) => match never {},
            Err(error) = boxed(|| usage::collect_on_own_node(&usage, self.link)) => Err(error),
        };
        // A renewal that came after the release would take the Lease back.
        if !renewals.is_finished() {
            renewals.abort();
            let _ = renewals.await;
        }
        agent.lease.release().await;
        if result.is_ok() {
            let hand_over = boxed(|| usage::hand_over_at_shutdown(&usage, self.link));
            tokio::join!(self.drain_journal(), boxed(|| self.leave()), hand_over);
        }
        result
    }

    async fn leave(&self) {
        let Agent { api, lease, config, .. } = self.agent;
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        Leaving { api, lease, kinds: config.kinds().collect(), expects_successor: is_in_pod }.run().await;
    }

    async fn empty_journal(&self) -> Infallible {
        match self.link {
            Some(link) => link.forward_records().await,
            None => self.agent.journal.trim(|| self.agent.api.now()).await,
        }
    }

    async fn drain_journal(&self) {
        if self.link.is_none() {
            return;
        }
        let journal = &self.agent.journal;
        if tokio::time::timeout(self.agent.config.drain_timeout, journal.drained()).await.is_err() {
            let bytes = journal.bytes();
            tracing::warn!(bytes, "the hub has not taken all records; they stay in the state directory");
        }
    }

    async fn serve_terms(&self) -> Result<(), Error> {
        while let Some(acquired) = self.shutdown.run_until_cancelled(boxed(|| self.stand_by())).await {
            acquired?;
            boxed(|| self.serve_term()).await?;
        }
        Ok(())
    }

    /// Returns when this replica has the Lease. Until then, it follows only what its webhooks need.
    async fn stand_by(&self) -> Result<(), Error> {
        let agent = self.agent;
        let has_webhooks = agent.config.webhook.is_some();
        let take_advice = async {
            let Some(link) = self.link else { return pending().await };
            link.take_advice(None).await
        };
        let usage = agent.usage_context();
        tokio::select! {
            () = agent.lease.acquired() => Ok(()),
            never = boxed(|| usage::hand_over_as_standby(&usage, self.link)) => match never {},
            never = take_advice, if has_webhooks => match never {},
            Err(error) = self.follow_policies(), if has_webhooks => Err(error),
            Err(error) = boxed(|| authors::follow(&agent.authors)), if has_webhooks => Err(error),
        }
    }

    async fn follow_policies(&self) -> Result<Infallible, Error> {
        let watches = Watches::new(self.agent.api.clone());
        let permits = Arc::new(Permits::new(self.agent.api.clone()));
        let policies = self.agent.load_policies(&watches, permits).await?;
        Ok(policies.follow().await)
    }

    /// One term as the leader. It ends with the Lease, at shutdown, or with an error that waiting cannot mend.
    async fn serve_term(&self) -> Result<(), Error> {
        tracing::info!("this replica leads");
        let agent = self.agent;
        let permits = Arc::new(Permits::new(agent.api.clone()));
        let executor = Arc::new(agent.executor(permits.clone()));
        if let Some(handover) = agent.lease.take_predecessor() {
            // A journal that cannot take this takes no intent either, and each policy then says so.
            let _ = agent.journal.note_handover(handover).await;
        }
        let keep_identity = async {
            let Some(link) = self.link else { return pending().await };
            link.keep_identity().await
        };
        let result = tokio::select! {
            Err(error) = boxed(|| self.lead(&permits, &executor)) => Err(error),
            Err(error) = boxed(|| authors::keep(&agent.authors)) => Err(error),
            Err(error) = keep_identity => Err(error),
            never = boxed(|| executor.finish_replacements()) => match never {},
            () = agent.lease.lost() => {
                tracing::warn!("this replica has lost the Lease, and stands by");
                Ok(())
            }
            () = self.shutdown.cancelled() => Ok(()),
        };
        executor.stop(CALLS_END_WITHIN).await;
        agent.metrics.set_policies(std::iter::empty());
        agent.metrics.rolled_back_workloads.set(0);
        agent.metrics.starved_pods.set(0);
        result
    }

    /// Runs the policy set, the controllers, and the streams that only a leader has.
    async fn lead(&self, permits: &Arc<Permits>, executor: &Arc<Executor>) -> Result<Infallible, Error> {
        let agent = self.agent;
        if let Some(link) = self.link {
            link.enrolled().await;
        }
        if !agent.config.rabbitmq {
            boxed(|| leave_rabbitmq(&agent.api)).await;
        }
        let watches = Arc::new(Watches::new(agent.api.clone()));
        let policies = agent.load_policies(&watches, permits.clone()).await?;
        let sizer = agent.sizer(&watches, &policies, executor);
        let cleanup = agent.cleanup(&watches, &policies, executor);
        let rabbitmq = agent.rabbitmq_context(&policies, executor);
        let webhooks = agent.webhook_context();
        let usage = agent.usage_context();

        let talk_to_hub = async {
            let Some(link) = self.link else { return pending().await };
            let inventory = Inventory::new(&sizer, &policies);
            let rightsizing = agent.rightsizing_context();
            let surveyor = agent.surveyor();
            let respondent = Respondent {
                api: &agent.api,
                config: &agent.config,
                cleanup: &cleanup,
                sizer: &sizer,
                rabbitmq: &rabbitmq,
                executor,
            };
            let answer = |question| respondent.answer(question).boxed();
            let absent_pods = executor.absent_pods();
            let sizing_troubles = &sizer.troubles();
            let leader =
                Leader { policies: &policies, permits, absent_pods: &absent_pods, sizing_troubles, answer: &answer };
            tokio::select! {
                never = boxed(|| link.take_advice(Some(&inventory))) => Ok(never),
                never = inventory.watch_kills() => Ok(never),
                never = rightsizing::keep_resources(&rightsizing, &watches) => Ok(never),
                never = boxed(|| link.control(leader)) => Ok(never),
                never = boxed(|| surveyor.run(link)) => Ok(never),
                result = boxed(|| usage::collect_as_leader(&usage, link, &sizer.pods)) => result,
            }
        };
        tokio::select! {
            result = talk_to_hub => result,
            never = boxed(|| policies.run()) => Ok(never),
            never = permits.keep_calendars() => Ok(never),
            never = cleanup.run() => Ok(never),
            never = boxed(|| volumes::run(&agent.api, executor)) => Ok(never),
            never = boxed(|| sizer.run()) => Ok(never),
            never = boxed(|| usage::watch_throttling(&usage, &sizer.pods, &sizer.context.throttling)) => Ok(never),
            never = boxed(|| rabbitmq::run(&rabbitmq)) => Ok(never),
            result = boxed(|| webhook::keep_registered(&webhooks, &policies)) => result,
        }
    }
}
