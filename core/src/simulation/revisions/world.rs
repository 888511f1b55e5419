//! A model of a hub's database, its agents, and the sessions between them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::LazyLock,
    time::Duration,
};

use fastrand::Rng;
use shipshape_crds::{Kind, PolicyKey, marks, selector::Labels, staging::Staging, status::Phase};

use super::Flaw;
use crate::{
    permits::Terms,
    placement::{Cluster, Difference, Policy, Revision},
    rollout::{Member, Progress, State},
    simulation::{pick, seeds::trace},
    sync::{Accepted, Feed, Generation, Held},
};

pub const CLUSTERS: usize = 4;
const POLICIES: usize = 3;
const SOAK: Duration = Duration::from_secs(2);

static WAVES: LazyLock<Staging> =
    LazyLock::new(|| Staging::read(&[(marks::WAVES.into(), "name=0;ring=a".into())].into()).unwrap());

/// The id of each policy's revision.
type Revisions = BTreeMap<PolicyKey, u32>;

/// Returns what agents make of a revision. Some ids stand for one that they cannot read, and some for one that fails.
pub fn phase_of(revision: u32) -> Phase {
    if revision.is_multiple_of(7) {
        Phase::Rejected
    } else if revision.is_multiple_of(5) {
        Phase::Error
    } else {
        Phase::Active
    }
}

fn policy_key(index: usize) -> PolicyKey {
    PolicyKey { kind: Kind::GarbageCollectionPolicy, namespace: "a".into(), name: index.to_string() }
}

/// What the database holds for one cluster.
#[derive(Clone)]
pub struct ClusterRow {
    cluster: Cluster<()>,
    assigned: Revisions,
    /// Every generation that the database has made for the cluster. The newest comes last.
    pub generations: Vec<Generation>,
    pub needs_adoption: bool,
    /// The revisions that the cluster's agent last reported on.
    reported: BTreeSet<u32>,
}

impl ClusterRow {
    fn new(index: usize) -> Self {
        Self {
            cluster: Cluster { id: (), name: index.to_string(), labels: Labels::new() },
            assigned: Revisions::new(),
            generations: vec![],
            needs_adoption: false,
            reported: BTreeSet::new(),
        }
    }

    /// Returns the cluster as a member of the policy's rollout, if the policy selects it.
    fn as_member(&self, policy: &Policy<u32>, session: Option<&Session>, flaw: Option<Flaw>) -> Option<Member> {
        let Cluster { name, labels, .. } = &self.cluster;
        let revision = policy.current.id;
        let phase = if flaw == Some(Flaw::TakesEveryReportForHealthy) { Phase::Active } else { phase_of(revision) };
        policy.current.selector.selects(name, labels).then(|| Member {
            wave: policy.staging.wave_of(name, labels),
            present: session.is_some() && !self.needs_adoption,
            phase: self.reported.contains(&revision).then(|| phase.as_str().into()),
            ..Member::default()
        })
    }
}

#[derive(Clone)]
pub struct Database {
    generation_counter: u64,
    pub policies: BTreeMap<PolicyKey, Policy<u32>>,
    pub clusters: Vec<ClusterRow>,
}

enum Message {
    /// The hub sends this to an agent.
    Delivery { generation: Generation, changes: Difference<PolicyKey, String> },
    /// An agent sends this to the hub.
    Report { revisions: BTreeSet<u32> },
}

struct Session {
    feed: Feed<PolicyKey>,
    /// The number of the last generation that was read.
    read_number: u64,
    in_transit: VecDeque<Message>,
}

impl Session {
    fn open(row: &mut ClusterRow, agent: &Accepted, flaw: Option<Flaw>) -> Self {
        row.needs_adoption = agent.generation.as_ref().is_some_and(|held| !row.generations.contains(held));
        let held = if flaw == Some(Flaw::IgnoresWhatTheAgentHolds) {
            row.assigned.iter().map(|(key, id)| (key.clone(), id.to_string())).collect()
        } else {
            agent.live().map(|held| (held.key.clone(), held.revision_id.clone())).collect()
        };
        Self { feed: Feed::new(held), read_number: 0, in_transit: VecDeque::new() }
    }

    fn send_newest_generation(&mut self, row: &ClusterRow) {
        let Some(newest) = row.generations.last().filter(|newest| newest.number != self.read_number) else { return };
        self.read_number = newest.number;
        let wanted: BTreeMap<_, _> = row.assigned.iter().map(|(key, id)| (key.clone(), id.to_string())).collect();
        if let Some(changes) = self.feed.advance(newest, wanted).unwrap() {
            self.in_transit.push_back(Message::Delivery { generation: newest.clone(), changes });
        }
    }
}

#[derive(Debug)]
enum Disturbance {
    Apply,
    Delete,
    Relabel,
    /// The agent restarts or its link drops, and the messages in transit are lost.
    DropLink,
    RestartHub,
    BackUpDatabase,
    RestoreDatabase,
    BackUpClusters,
    RestoreCluster,
    Adopt,
}

pub struct World {
    pub random: Rng,
    flaw: Option<Flaw>,
    /// This is outside the database, so that no id is given twice after a restore.
    last_revision_id: u32,
    pub database: Database,
    backup: Database,
    pub agents: [Accepted; CLUSTERS],
    cluster_backups: [Accepted; CLUSTERS],
    /// How many restores have taken a cluster back to another generation.
    pub rewinds: u64,
    sessions: [Option<Session>; CLUSTERS],
    /// The contents of every generation that was ever made, by its id.
    history: BTreeMap<String, Revisions>,
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let clusters = (0..CLUSTERS).map(ClusterRow::new).collect();
        let database = Database { generation_counter: 0, policies: BTreeMap::new(), clusters };
        let mut world = Self {
            random: Rng::with_seed(seed),
            flaw,
            last_revision_id: 0,
            backup: database.clone(),
            database,
            agents: Default::default(),
            cluster_backups: Default::default(),
            rewinds: 0,
            sessions: Default::default(),
            history: BTreeMap::new(),
        };
        world.place_policies();
        world.backup = world.database.clone();
        world
    }

    /// Assigns revisions to clusters, and makes a new generation for each cluster whose revisions change.
    fn place_policies(&mut self) {
        let database = &mut self.database;
        database.generation_counter += 1;
        for row in &mut database.clusters {
            let wanted = database.policies.iter().filter_map(|(key, policy)| {
                policy.place(&row.cluster, row.assigned.get(key).copied()).map(|revision| (key, revision))
            });
            let is_unchanged = wanted.clone().eq(row.assigned.iter().map(|(key, revision)| (key, *revision)));
            if !is_unchanged || row.generations.is_empty() {
                let wanted: Revisions = wanted.map(|(key, revision)| (key.clone(), revision)).collect();
                let generation = Generation { number: database.generation_counter, id: self.history.len().to_string() };
                self.history.insert(generation.id.clone(), wanted.clone());
                row.generations.push(generation);
                row.assigned = wanted;
            }
        }
    }

    /// Applies a new revision of a policy, with a random selector, and staged half of the time.
    fn apply(&mut self, key: PolicyKey) {
        self.last_revision_id += self.random.u32(1..4);
        let staging = if self.random.bool() { WAVES.clone() } else { Staging::default() };
        let state = if staging.is_staged() { State::Progressing } else { State::Complete };
        let selector = pick(&mut self.random, &["*", "*", "ring!=b"]).parse().unwrap();
        let mut policy = Policy {
            current: Revision { id: self.last_revision_id, selector },
            staging,
            progress: Progress { state, ..Progress::default() },
            stable: None,
            earlier: vec![],
        };
        if let Some(old) = self.database.policies.remove(&key) {
            policy.stable = if old.progress.state == State::Complete { Some(old.current.id) } else { old.stable };
            policy.earlier = old.earlier;
            policy.earlier.push(old.current);
        }
        self.database.policies.insert(key, policy);
    }

    /// Reviews every rollout, and checks that no bad revision passes a wave in which a cluster could have shown it.
    pub fn review_rollouts(&mut self, now: i64) {
        let mut has_moved = false;
        for policy in self.database.policies.values_mut().filter(|policy| policy.progress.state != State::Complete) {
            let clusters = self.database.clusters.iter().zip(&self.sessions);
            let members: Vec<_> =
                clusters.filter_map(|(row, session)| row.as_member(policy, session.as_ref(), self.flaw)).collect();
            let before = &policy.progress;
            let after = before.review(&members, SOAK, now);

            let mut released = members.iter().filter(|member| member.wave <= before.wave);
            let is_observed = released.any(|member| member.present || member.phase.is_some());
            let has_advanced = after.wave > before.wave || after.state == State::Complete;
            if has_advanced && is_observed {
                assert_eq!(phase_of(policy.current.id), Phase::Active, "a bad revision has passed a wave");
            }
            has_moved |= after.wave != before.wave || after.state != before.state;
            trace(format_args!("  revision {}: {after:?}", policy.current.id));
            policy.progress = after;
        }
        if has_moved {
            self.place_policies();
        }
    }

    /// Opens the cluster's session if it has none, sends what its agent lacks, and lets one message arrive.
    pub fn step_session(&mut self, cluster: usize) {
        let row = &mut self.database.clusters[cluster];
        let agent = &mut self.agents[cluster];
        let session = self.sessions[cluster].get_or_insert_with(|| Session::open(row, agent, self.flaw));
        if !row.needs_adoption {
            session.send_newest_generation(row);
        }
        match session.in_transit.pop_front() {
            Some(Message::Delivery { generation, changes }) => {
                let intended = &self.history[&generation.id];
                let expected = expected_holdings(agent, intended);
                trace(format_args!("  {generation:?}: {changes:?}"));
                accept(agent, generation, changes);
                assert_eq!(holdings(agent), expected, "the agent holds no one generation");
                let revisions = intended.values().copied().collect();
                session.in_transit.push_back(Message::Report { revisions });
            }
            Some(Message::Report { revisions }) => row.reported = revisions,
            None => {}
        }
    }

    /// Makes one random edit, or causes one random fault.
    pub fn disturb(&mut self) {
        let cluster = self.random.usize(..CLUSTERS);
        let policy = self.random.usize(..POLICIES);
        let disturbance = match self.random.u8(..24) {
            0..7 => Disturbance::Apply,
            7..9 => Disturbance::Delete,
            9..11 => Disturbance::Relabel,
            11..15 => Disturbance::DropLink,
            15 => Disturbance::RestartHub,
            16 => Disturbance::BackUpDatabase,
            17 => Disturbance::RestoreDatabase,
            18..20 => Disturbance::BackUpClusters,
            20..22 => Disturbance::RestoreCluster,
            _ => Disturbance::Adopt,
        };
        trace(format_args!("  {disturbance:?}, with cluster {cluster} and policy {policy}"));
        match disturbance {
            Disturbance::Apply => {
                self.apply(policy_key(policy));
                self.place_policies();
            }
            Disturbance::Delete => {
                self.database.policies.remove(&policy_key(policy));
                self.place_policies();
            }
            Disturbance::Relabel => {
                let ring = self.random.char('a'..='c');
                self.database.clusters[cluster].cluster.labels = [("ring".into(), ring.into())].into();
                self.place_policies();
            }
            Disturbance::DropLink => self.sessions[cluster] = None,
            Disturbance::RestartHub => self.sessions = Default::default(),
            Disturbance::BackUpDatabase => self.backup = self.database.clone(),
            Disturbance::RestoreDatabase => {
                self.database = self.backup.clone();
                self.sessions = Default::default();
            }
            Disturbance::BackUpClusters => self.cluster_backups = self.agents.clone(),
            Disturbance::RestoreCluster => {
                let backup = self.cluster_backups[cluster].clone();
                self.rewinds += u64::from(backup.generation != self.agents[cluster].generation);
                self.agents[cluster] = backup;
                self.sessions[cluster] = None;
            }
            Disturbance::Adopt => self.database.clusters[cluster].needs_adoption = false,
        }
    }
}

/// Commits a delivery as an agent does, leaving out the revisions that it cannot read.
fn accept(agent: &mut Accepted, generation: Generation, changes: Difference<PolicyKey, String>) {
    let mut readable = vec![];
    for (key, revision_id) in changes.upserts {
        let revision = revision_id.parse().unwrap();
        if phase_of(revision) != Phase::Rejected {
            readable.push(Held::new(key, revision, revision_id, Default::default()));
        }
    }
    agent.commit(generation, Terms::default(), &readable, |key| changes.removals.contains(key));
}

fn holdings(agent: &Accepted) -> Revisions {
    agent.live().map(|held| (held.key.clone(), held.revision)).collect()
}

/// After a delivery, an agent must hold the intended revisions. In place of one that it cannot read, it keeps its own.
fn expected_holdings(agent: &Accepted, intended: &Revisions) -> Revisions {
    let before = holdings(agent);
    let mut expected = Revisions::new();
    for (key, &revision) in intended {
        if phase_of(revision) != Phase::Rejected {
            expected.insert(key.clone(), revision);
        } else if let Some(&kept) = before.get(key) {
            expected.insert(key.clone(), kept);
        }
    }
    expected
}
