//! Whether a workload's pods would have a node at their new size, and how large a new pod may be.

use std::fmt;

use serde::{Deserialize, Serialize};
use shipshape_crds::pod_resources::ResourceName;

use super::Workload;
use crate::pods::{Load, Nodes};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "is")]
pub enum Fit {
    /// The cluster has reported no node.
    #[default]
    Unknown,
    Fits,
    /// A pod would not fit on the node `from`, where it runs, but `node` would take it.
    Elsewhere {
        from: String,
        node: String,
    },
    Nowhere,
}

impl Fit {
    /// Returns the worst fit among the workload's pods, if each requested `after`. Only what grows has to fit.
    pub(super) fn of(name: &str, workload: &Workload, after: Load, nodes: &Nodes) -> Self {
        let is_by_capacity = workload.placed.is_empty() && workload.node_capacity.is_some();
        if nodes.is_empty() && !is_by_capacity {
            return Self::Unknown;
        }
        let node_with_room = || nodes.that_would_take(&workload.placement, after);
        if workload.placed.is_empty() {
            let grows = after.exceeds(workload.load).is_some();
            let fits_a_new_node = workload.node_capacity.is_some_and(|capacity| after.fits_in(capacity));
            return if grows && !fits_a_new_node && node_with_room().is_none() { Self::Nowhere } else { Self::Fits };
        }

        let Some(full_node) = first_full_node(workload, after, nodes) else { return Self::Fits };
        // A DaemonSet's pod cannot move to another node.
        if is_daemon_set(name) {
            return Self::Nowhere;
        }
        match node_with_room() {
            Some(node) => Self::Elsewhere { from: full_node.into(), node: node.into() },
            None => Self::Nowhere,
        }
    }

    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Unknown => "Unknown",
            Self::Fits => "Fits",
            Self::Elsewhere { .. } => "Elsewhere",
            Self::Nowhere => "Nowhere",
        }
    }

    /// Returns the node that would take the pod if its own would not, and otherwise an empty string.
    pub fn node(&self) -> &str {
        if let Self::Elsewhere { node, .. } = self { node } else { "" }
    }

    pub fn is_trouble(&self) -> bool {
        matches!(self, Self::Elsewhere { .. } | Self::Nowhere)
    }
}

fn is_daemon_set(name: &str) -> bool {
    name.starts_with("DaemonSet/")
}

/// Returns the most that a new pod may request, if it could not be scheduled with all of `wanted`.
///
/// Nothing says whether an autoscaler would add a node. So wherever the `template` would be scheduled today, the pod
/// must fit today too.
pub(super) fn new_pod_room(
    name: &str,
    workload: &Workload,
    template: Load,
    wanted: Load,
    nodes: &Nodes,
) -> Option<Load> {
    if wanted.fits_in(template) {
        return None;
    }
    let in_place_of_old_pods = || workload.placed.iter().filter_map(|(node, old)| Some(nodes.free_on(node)? + *old));
    let room = if is_daemon_set(name) && !workload.placed.is_empty() {
        in_place_of_old_pods()
            .reduce(|first, second| Load { cpu: first.cpu.min(second.cpu), memory: first.memory.min(second.memory) })?
    } else if nodes.is_empty() {
        workload.node_capacity?
    } else if let Some(node) = nodes.that_would_take(&workload.placement, wanted) {
        nodes.free_on(node)?
    } else {
        let eligible = nodes.eligible_for(&workload.placement);
        let free = eligible.iter().filter_map(|node| nodes.free_on(node));
        let capacities = eligible.iter().filter_map(|node| nodes.capacity_of(node)).chain(workload.node_capacity);
        capacity_of_absent_nodes(workload, &eligible, nodes)
            .or_else(|| roomiest(free, template, wanted))
            .or_else(|| roomiest(in_place_of_old_pods(), template, wanted))
            .or_else(|| roomiest(capacities, template, wanted))
            .unwrap_or(template)
    };
    (!wanted.fits_in(room)).then_some(room)
}

/// For a workload whose pods all fit, returns the nodes that show this, and that a new pod would have room. Nothing that
/// happens to another node can change either. Returns `None` if any node may matter.
pub(super) fn decisive_nodes(
    name: &str,
    workload: &Workload,
    larger_new_pod: Option<Load>,
    nodes: &Nodes,
) -> Option<Box<[String]>> {
    if workload.placed.is_empty() {
        return None;
    }
    let mut decisive: Vec<String> = workload.placed.keys().map(ToString::to_string).collect();
    if let Some(wanted) = larger_new_pod.filter(|_| !is_daemon_set(name)) {
        decisive.push(nodes.that_would_take(&workload.placement, wanted)?.into());
    }
    Some(decisive.into())
}

/// Returns the capacity of the nodes where the workload last ran, if their group has scaled to zero.
fn capacity_of_absent_nodes(workload: &Workload, eligible: &[&str], nodes: &Nodes) -> Option<Load> {
    let capacity = workload.node_capacity.filter(|_| workload.placed.is_empty())?;
    let is_present = eligible.iter().filter_map(|name| nodes.get(name)).any(|node| capacity.fits_in(node.allocatable));
    (!is_present).then_some(capacity)
}

/// Of the rooms that hold the template, returns the one that holds the most of `wanted`.
fn roomiest(rooms: impl Iterator<Item = Load>, template: Load, wanted: Load) -> Option<Load> {
    let thousandths_held = |room: &Load| -> u64 {
        let of_resource = |resource: ResourceName| {
            let needed = wanted.amount(resource).max(1);
            room.amount(resource).min(needed).saturating_mul(1000) / needed
        };
        ResourceName::ALL.into_iter().map(of_resource).sum()
    };
    rooms.filter(|room| template.fits_in(*room)).max_by_key(thousandths_held)
}

/// Returns the first node that has no room for its pod of the workload to grow to `after`.
fn first_full_node<'a>(workload: &'a Workload, after: Load, nodes: &Nodes) -> Option<&'a str> {
    for (node, current) in &workload.placed {
        let growth = after.less(*current);
        if nodes.free_on(node).is_some_and(|free| growth.exceeds(free).is_some()) {
            return Some(node);
        }
    }
    None
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("no node is known"),
            Self::Fits => f.write_str("the whole pod fits its node"),
            Self::Elsewhere { from, node } => {
                write!(f, "the pod would not fit node {from}, but node {node} would take it")
            }
            Self::Nowhere => {
                f.write_str("no eligible node would take the pod, so it is raised only as far as there is room")
            }
        }
    }
}
