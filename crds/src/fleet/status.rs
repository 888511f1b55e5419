//! The status of a FleetPolicy, a FleetBudget or a FleetCluster.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::Condition;

/// What the hub and its clusters have made of the resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FleetStatus {
    /// The metadata.generation that this status describes. It is -1 until `shipshape sync` has seen the resource.
    pub observed_generation: i64,
    /// The kind, namespace and name that the policy or the budget has in the hub.
    pub policy: Option<String>,
    /// The hub's current revision of it.
    pub revision: Option<u32>,
    /// How many of the selected clusters are in each state.
    pub clusters: Option<ClusterCounts>,
    /// The first few clusters that are not ready, and why. The gravest come first.
    pub causes: Option<Vec<Cause>>,
    /// The cluster's state, as `shipshape get clusters` shows it, or NotRegistered.
    pub state: Option<String>,
    /// The conditions Ready, Reconciling and Stalled, for `kubectl wait`, Flux and Argo CD. Exactly one is True.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ClusterCounts {
    /// How many clusters are selected. The other counts add up to this.
    pub selected: u32,
    /// The clusters in which the current revision does what it says.
    pub ready: u32,
    /// The clusters in which it waits for an approval.
    pub held: u32,
    /// The clusters in which it cannot run, or has harmed a pod.
    pub failing: u32,
    /// The connected clusters that have yet to get it, or are still resizing pods.
    pub pending: u32,
    /// The clusters in which a halt stops it.
    pub halted: u32,
    /// The clusters that do not have its namespace.
    pub waiting: u32,
    /// The clusters that are not connected, and were neither held nor failing when they last reported.
    pub disconnected: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Cause {
    /// The cluster's name.
    pub cluster: String,
    /// The policy's phase there, or else the state of the cluster.
    pub phase: String,
    /// The cause, in words.
    pub message: String,
}
