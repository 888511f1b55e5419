//! A database, its hubs, and simulated agents.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};
use shipshape_lab::{Database, Hub};
use shipshape_transport::JoinToken;
use tokio::task::JoinSet;

use super::{
    client::{self, Client},
    gauge,
    load::Load,
    objects,
    simulated::{Replica, SimulatedAgent, State},
    size::Size,
    usage::{self, PATTERNS},
    wait::{POLL_INTERVAL, RUNTIME, poll_until, progress},
};

/// A warm fleet has this many clean-up policies, beside its budget.
pub const POLICIES: usize = 50;
/// One policy in so many has overrides.
const OVERRIDDEN_ONE_IN: usize = 5;
/// The clusters have these values of the label `env`, in turn.
const ENVIRONMENTS: [&str; 3] = ["prod", "staging", "dev"];
const CONCURRENT_ENROLMENTS: usize = 8;
/// A new fleet connects in waves of about this size, so that its first advice does not all wait at once.
const CONTAINERS_IN_A_WAVE: usize = 50_000;
/// Each cluster of a warm fleet has made this many deletions.
const PAST_DELETIONS: usize = 10;
/// Tells the rows of simulated clusters from those of real ones.
pub const SIMULATED_NAMES: &str = "LIKE 'cluster-%'";

/// Each `revision` has another TTL, which is so long that nothing falls due.
fn policy(number: usize, revision: usize) -> Value {
    let name = format!("policy-{number}");
    let policy = objects::config_map_policy(&name, json!({"app": format!("app-{number}")}), 9_000_000 + revision);
    if !number.is_multiple_of(OVERRIDDEN_ONE_IN) {
        return policy;
    }
    let mut template = policy;
    template["metadata"] = json!({"name": name, "namespace": "default"});
    let overrides = json!([
        {"clusters": "env=staging", "patch": {"behavior": {"batchSize": 20}}},
        {"clusters": "env=dev", "patch": {"behavior": {"batchSize": 10}}},
    ]);
    let spec = json!({"clusters": "*", "template": template, "overrides": overrides});
    json!({"apiVersion": "shipshape.dev/v1alpha1", "kind": "FleetPolicy", "metadata": {"name": name}, "spec": spec})
}

/// Every action needs a permit, and the rates are too high to make any wait.
fn budget() -> Value {
    json!({
        "apiVersion": "shipshape.dev/v1alpha1",
        "kind": "FleetBudget",
        "metadata": {"name": "fleet", "annotations": {"shipshape.dev/clusters": "*"}},
        "spec": {"deletionsPerSecond": 100_000, "podChangesPerMinute": 1_000_000},
    })
}

/// The fields are in the order in which they must stop.
pub struct Fleet {
    load: Option<Load>,
    tasks: JoinSet<()>,
    pub agents: Vec<Arc<SimulatedAgent>>,
    /// A client of the first replica.
    pub client: Client,
    pub hubs: Vec<Hub>,
    pub database: Database,
    last_revision: usize,
}

impl Fleet {
    /// The clusters are spread over the replicas, as a load balancer would spread them. They do not connect yet.
    pub fn enrol(size: &Size, replicas: usize, clusters: usize, containers: usize) -> Result<Self> {
        let database = start_database(size)?;
        let hubs = (0..replicas).map(|_| database.hub("")).collect::<Result<Vec<_>>>()?;
        let create_token = |env: &str| -> Result<JoinToken> {
            Ok(hubs[0].run(&format!("join-token create {env} --max-clusters {clusters} --label env={env}"))?.parse()?)
        };
        let tokens = ENVIRONMENTS.into_iter().map(create_token).collect::<Result<Vec<_>>>()?;
        let agents = RUNTIME.block_on(async {
            let replica = |hub: &Hub| Replica::new(format!("https://{}", hub.address), &tokens[0]);
            let replicas = hubs.iter().map(replica).collect::<Result<Vec<_>>>()?;
            let enrol = |number: usize| {
                if number > 0 && number.is_multiple_of(2000) {
                    progress(format!("{number} of {clusters} clusters have enrolled"));
                }
                let token = &tokens[number % tokens.len()];
                SimulatedAgent::enrol(&replicas[number % replicas.len()], token, number, containers)
            };
            stream::iter(0..clusters).map(enrol).buffered(CONCURRENT_ENROLMENTS).map_ok(Arc::new).try_collect().await
        })?;
        let client = client::connect(&hubs[0])?;
        Ok(Self { load: None, tasks: JoinSet::new(), agents, client, hubs, database, last_revision: 0 })
    }

    pub fn connect(&mut self, agents: Range<usize>) {
        for agent in &self.agents[agents] {
            let agent = agent.clone();
            self.tasks.spawn_on(async move { match agent.run().await {} }, RUNTIME.handle());
        }
    }

    /// Starts a connected fleet under its steady load. It has policies, a budget, findings, savings, past deletions, and
    /// recommenders that have seen 14 days.
    pub fn warm(size: &Size, replicas: usize, clusters: usize, containers: usize) -> Result<Self> {
        progress(format!("starting {clusters} clusters of {containers} containers"));
        let mut fleet = Self::enrol(size, replicas, clusters, containers)?;
        progress("applying the policies");
        let documents: Vec<Value> = (0..POLICIES).map(|number| policy(number, 0)).chain([budget()]).collect();
        for some in documents.chunks(10) {
            client::apply(&mut fleet.client, some)?;
        }
        fleet.change_policy(0)?;
        fleet.warm_recommenders()?;
        fleet.connect_the_rest()?;
        poll_until("the listings' sums are made", size.fixed_seconds(5, 1), || {
            Ok(fleet.count_rows("unmerged_changes")? == 0)
        })?;
        progress("vacuuming");
        fleet.database.sql("VACUUM ANALYZE; CHECKPOINT")?;
        fleet.load = Some(Load::start(size, fleet.agents.clone()));
        let megabytes = fleet.database_megabytes()?;
        progress(format!("the fleet is under load, with {megabytes:.0} MB in {}", fleet.database.url));
        progress(format!("the hub is process {}, and PostgreSQL is {}", fleet.hub_pid(), fleet.database.postmaster()?));
        Ok(fleet)
    }

    /// To save time, only some containers of the first cluster are backfilled, and the rest are copies of those.
    fn warm_recommenders(&mut self) -> Result<()> {
        progress("backfilling some containers, and copying their recommenders");
        let containers = self.agents[0].containers;
        let now = Timestamp::now().as_second();
        self.connect(0..1);
        self.await_settled(0..1, None)?;
        let histories: Vec<_> = (0..PATTERNS.min(containers)).map(|number| usage::fortnight(number, now)).collect();
        self.agents[0].upload(usage::backfill(&histories, now));
        self.await_compacted(POLL_INTERVAL)?;

        self.database.sql(&format!(include_str!("warm.sql"), containers = containers, patterns = PATTERNS))?;
        let copied_at = Instant::now();
        self.agents[0].reconnect();
        self.await_settled(0..1, Some(copied_at))
    }

    fn connect_the_rest(&mut self) -> Result<()> {
        for agent in &self.agents {
            agent.survey();
            agent.record_past_deletions(PAST_DELETIONS);
        }
        let clusters = self.agents.len();
        let wave = CONTAINERS_IN_A_WAVE.div_ceil(self.agents[0].containers);
        for first in (1..clusters).step_by(wave) {
            let end = clusters.min(first + wave);
            self.connect(first..end);
            self.await_settled(0..end, None)?;
            if first == 1 {
                // The statements would otherwise keep the plans that suited empty tables.
                self.database.sql("ANALYZE")?;
            }
            let megabytes = gauge::resident_megabytes(self.hub_pid())?;
            progress(format!("{end} of {clusters} clusters have their advice, and the hub has {megabytes:.0} MB"));
        }
        poll_until("the findings and the records are stored", POLL_INTERVAL, || {
            Ok(self.all_agents(|state| !state.has_pending_survey && state.has_recorded_all()))
        })
    }

    pub fn load(&self) -> Result<&Load> {
        self.load.as_ref().context("the fleet is not warm")
    }

    pub fn shape(&self) -> String {
        format!("{} clusters of {} containers", self.agents.len(), self.agents[0].containers)
    }

    /// The process of the first replica.
    pub fn hub_pid(&mut self) -> u32 {
        self.hubs[0].process().id()
    }

    pub fn database_megabytes(&self) -> Result<f64> {
        Ok(self.database.sql("SELECT pg_database_size(current_database())")?.parse::<f64>()? / 1e6)
    }

    /// Gives every cluster a new revision of one policy.
    pub fn change_policy(&mut self, number: usize) -> Result<()> {
        self.last_revision += 1;
        client::apply(&mut self.client, &[policy(number % POLICIES, self.last_revision)])
    }

    pub fn count_agents(&self, condition: impl Fn(&State) -> bool) -> usize {
        self.agents.iter().filter(|agent| condition(&agent.state.lock())).count()
    }

    pub fn all_agents(&self, condition: impl Fn(&State) -> bool) -> bool {
        self.agents.iter().all(|agent| condition(&agent.state.lock()))
    }

    /// `from` is the rest of the SQL statement, after `FROM`.
    pub fn count_rows(&self, from: &str) -> Result<usize> {
        Ok(self.database.sql(&format!("SELECT count(*) FROM {from}"))?.parse()?)
    }

    /// Waits until each of the agents has its policies and its advice, and the hub has stored its acceptance, its
    /// statuses and its workloads. With `since`, only a connection from after that time counts.
    pub fn await_settled(&self, agents: Range<usize>, since: Option<Instant>) -> Result<()> {
        let agents = &self.agents[agents];
        let has_synced = |agent: &Arc<SimulatedAgent>| {
            let state = agent.state.lock();
            state.policies_synced_at > since && state.inventory_sent_at > since
        };
        let ready_clusters = format!(
            "clusters JOIN connected_clusters USING (id)
             WHERE has_reported AND accepted_generation = generation AND name {SIMULATED_NAMES}"
        );
        poll_until("the fleet has settled", POLL_INTERVAL, || {
            Ok(agents.iter().all(has_synced) && self.count_rows(&ready_clusters)? >= agents.len())
        })
    }

    /// Waits until the usage that the agents have released so far is compacted.
    pub fn await_compacted(&self, poll_interval: Duration) -> Result<()> {
        self.await_compacted_or(poll_interval, || false).map(drop)
    }

    /// Like [`Self::await_compacted`], but returns false as soon as `is_too_late`.
    pub fn await_compacted_or(&self, poll_interval: Duration, is_too_late: impl Fn() -> bool) -> Result<bool> {
        let mut uploading: Vec<_> = self.agents.iter().collect();
        poll_until("the usage is uploaded", POLL_INTERVAL, || {
            uploading.retain(|agent| !agent.state.lock().pending_usage.is_empty());
            Ok(uploading.is_empty() || is_too_late())
        })?;
        let newest = self.database.sql("SELECT coalesce(max(id), 0) FROM usage_batches")?;
        let mut is_compacted = false;
        poll_until("the usage is compacted", poll_interval, || {
            is_compacted = self.count_rows(&format!("usage_batches WHERE id <= {newest}"))? == 0;
            Ok(is_compacted || is_too_late())
        })?;
        Ok(uploading.is_empty() && is_compacted)
    }

    /// Kills PostgreSQL, and waits until it is back.
    pub fn kill_database(&self) -> Result<()> {
        restart(&self.database)
    }
}

fn start_database(size: &Size) -> Result<Database> {
    let database = Database::start()?;
    for setting in &size.postgres_settings {
        let (name, value) = setting.split_once('=').with_context(|| format!("--postgres {setting} has no ="))?;
        database.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"))?;
    }
    if !size.postgres_settings.is_empty() {
        restart(&database)?;
    }
    Ok(database)
}

fn restart(database: &Database) -> Result<()> {
    let killed = database.postmaster()?;
    database.kill()?;
    poll_until("PostgreSQL is back", POLL_INTERVAL, || {
        Ok(database.postmaster().is_ok_and(|pid| pid != killed) && database.sql("SELECT 1").is_ok())
    })
}
