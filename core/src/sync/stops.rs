//! Whether a whole cluster stands still: because it is halted, or because the hub cannot vouch for its policies.
//!
//! A reason to stop takes effect as soon as it is heard. Going on again takes effect only once it is stored.

use super::{Accepted, Doubt};

/// The hub's word on whether a cluster is halted. Each session starts with one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Order {
    /// This rises from each order of a session to the next.
    pub serial: u64,
    /// The id of the halt, or `None` if the cluster may run.
    pub halt: Option<String>,
    /// The number of the cluster's generation when the hub read the order.
    pub generation: u64,
    pub needs_adoption: bool,
}

impl Order {
    /// A commit shows that the cluster needs no adoption, whatever an order that was read earlier says.
    fn awaits_adoption(&self, has_received_commit: bool) -> bool {
        self.needs_adoption && !has_received_commit
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error(transparent)]
    Doubt(Doubt),
    #[error("nothing is changed until `shipshape resume`")]
    Halt,
}

/// What must be in the agent's store before an order may be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prerequisite {
    Doubt(Doubt),
    /// A commit of this session, with at least this number.
    Generation(u64),
}

/// The reasons to stop that a process has heard, and that may not be stored yet.
#[derive(Clone, Debug, Default)]
pub struct StopReasons {
    halt: Option<String>,
    doubt: Option<Doubt>,
    last_serial: u64,
}

impl StopReasons {
    pub fn cause(&self, accepted: &Accepted) -> Option<Stop> {
        let is_halted = self.halt.is_some() || accepted.halt.is_some();
        self.doubt.or(accepted.doubt).map(Stop::Doubt).or(is_halted.then_some(Stop::Halt))
    }

    /// Takes from an order whatever stops the cluster. `has_received_commit` is about the order's own session.
    pub fn hear_order(&mut self, order: &Order, accepted: &Accepted, has_received_commit: bool) {
        self.last_serial = order.serial;
        if order.halt.is_some() {
            self.halt.clone_from(&order.halt);
        }
        let is_behind = accepted.generation.as_ref().is_some_and(|own| own.number < order.generation);
        if order.awaits_adoption(has_received_commit) {
            self.hear_doubt(Doubt::NeedsAdoption);
        } else if is_behind && !has_received_commit {
            self.hear_doubt(Doubt::Behind);
        }
    }

    pub fn hear_doubt(&mut self, doubt: Doubt) {
        self.doubt = Some(doubt);
    }

    pub fn prerequisite(&self, order: &Order, accepted: &Accepted, has_received_commit: bool) -> Option<Prerequisite> {
        if order.awaits_adoption(has_received_commit) {
            return Some(Prerequisite::Doubt(Doubt::NeedsAdoption));
        }
        // Whoever resumed did so for the policies of that moment, and not for those that this cluster last heard of.
        let is_resume = order.halt.is_none() && self.cause(accepted).is_some();
        is_resume.then_some(Prerequisite::Generation(order.generation))
    }

    /// Ends the halt if the order is a resume that no later order has overtaken.
    pub fn note_stored_order(&mut self, order: &Order) {
        if order.halt.is_none() && order.serial == self.last_serial {
            self.halt = None;
        }
    }

    /// Adds the halt that has been heard to a commit that is about to be stored.
    ///
    /// The commit ends any doubt, and in a restored cluster that doubt may be all that the store has in place of a halt.
    pub fn add_halt_to(&self, commit: &mut Accepted) {
        if self.halt.is_some() {
            commit.halt.clone_from(&self.halt);
        }
    }

    pub fn note_stored_commit(&mut self) {
        self.doubt = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{permits::Terms, sync::Generation};

    #[test]
    fn a_commit_that_is_stored_before_the_halt_leaves_a_restored_cluster_halted() {
        let mut stored = Accepted { doubt: Some(Doubt::Restored), ..Accepted::default() };
        let mut reasons = StopReasons::default();
        reasons.hear_order(&Order { halt: Some("a".into()), ..Order::default() }, &stored, false);

        stored.commit(Generation::default(), Terms::default(), &[], |_| false);
        reasons.add_halt_to(&mut stored);

        let next_process = StopReasons::default();
        assert_eq!(next_process.cause(&stored), Some(Stop::Halt));
    }
}
