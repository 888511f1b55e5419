//! What a simulated agent's streams share, and what a benchmark reads of it. The state outlasts each connection.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use jiff::Timestamp;
use shipshape_proto::v1::{Generation, Lane, PolicyKey, UsageRequest, agent_service_client::AgentServiceClient};
use tokio::sync::Notify;
use tonic::transport::Channel;
use uuid::Uuid;

pub type Client = AgentServiceClient<Channel>;

#[derive(Default)]
pub struct State {
    /// The id of the revision that the agent holds of each policy.
    pub(super) revision_ids: BTreeMap<PolicyKey, String>,
    pub(super) accepted: Option<Generation>,
    pub revisions_received: usize,
    /// When the agent last had a commit that brought a revision.
    pub policies_changed_at: Option<Instant>,
    /// When the latest control stream had its first message.
    pub session_opened_at: Option<Instant>,
    /// When the latest control stream had its first commit.
    pub policies_synced_at: Option<Instant>,
    pub halt: Option<Halt>,
    /// When the latest advice stream had sent the whole inventory.
    pub inventory_sent_at: Option<Instant>,
    /// The workloads are numbered from here, so raising this replaces the oldest.
    pub(super) first_workload: usize,
    /// The workloads whose pods have the second of their two sizes.
    pub(super) resized: BTreeSet<usize>,
    /// The workloads that have changed, come or gone since they were last described.
    pub(super) changed_workloads: BTreeSet<usize>,
    /// The uploads that the hub has yet to answer.
    pub pending_usage: VecDeque<UsageRequest>,
    /// The hub has yet to store a survey that the agent has made.
    pub has_pending_survey: bool,
    /// The actions that wait for a permit.
    pub(super) due: VecDeque<Action>,
    /// The actions whose records the hub has yet to acknowledge.
    pub(super) journal: VecDeque<Journalled>,
    /// The sequence number of the last journal entry.
    last_sequence: u64,
    /// The id of every deletion that the agent has made.
    pub deletion_ids: Vec<Uuid>,
}

pub struct Halt {
    pub(super) id: String,
    pub received_at: Instant,
}

#[derive(Clone, Copy)]
pub(super) enum Action {
    Deletion,
    Resize { workload: usize },
}

impl Action {
    pub fn lane(self) -> Lane {
        match self {
            Self::Deletion => Lane::Deletions,
            Self::Resize { .. } => Lane::PodChanges,
        }
    }
}

/// An action has two entries in the journal, its intent and then its outcome.
pub(super) struct Journalled {
    pub action: Action,
    pub id: Uuid,
    pub at: Timestamp,
    pub outcome_sequence: u64,
}

impl State {
    /// Whether the hub has the record of everything that fell due.
    pub fn has_recorded_all(&self) -> bool {
        self.due.is_empty() && self.journal.is_empty()
    }

    pub(super) fn act(&mut self, action: Action) {
        let id = Uuid::now_v7();
        self.last_sequence += 2;
        self.journal.push_back(Journalled { action, id, at: Timestamp::now(), outcome_sequence: self.last_sequence });
        match action {
            Action::Deletion => self.deletion_ids.push(id),
            Action::Resize { workload } => {
                if !self.resized.remove(&workload) {
                    self.resized.insert(workload);
                }
                self.changed_workloads.insert(workload);
            }
        }
    }
}

/// Each of these tells one stream that the state has work for it.
#[derive(Default)]
pub(super) struct Wakers {
    pub control: Notify,
    pub records: Notify,
    pub usage: Notify,
    pub advice: Notify,
    pub survey: Notify,
    pub reconnect: Notify,
}
