//! Stops the cluster and lets it go on, as [`shipshape_core::sync::StopReasons`] decides.

use shipshape_core::sync::{Doubt, Order, Prerequisite};

use super::Policies;
use crate::cluster::ApiError;

impl Policies {
    pub fn is_halted(&self) -> bool {
        self.halt_cause().is_some()
    }

    /// Why the cluster stands still, as the policies' statuses put it.
    pub(super) fn halt_cause(&self) -> Option<String> {
        self.context.config.hub.as_ref()?;
        let accepted = self.accepted.lock().clone();
        self.stop_reasons.lock().cause(&accepted).map(|stop| stop.to_string())
    }

    /// Passes a change on to the executor, through the permits, and to the statuses.
    pub(super) fn enforce_halt(&self) {
        self.permits.set_halted(self.is_halted());
        self.inputs.send_replace(());
    }

    /// Whatever in the order stops the cluster takes effect at once.
    pub fn hear_order(&self, order: &Order, has_received_commit: bool) {
        let accepted = self.accepted.lock().clone();
        self.stop_reasons.lock().hear_order(order, &accepted, has_received_commit);
        self.enforce_halt();
    }

    #[cfg(test)]
    pub fn hear_halt(&self) {
        self.hear_order(&Order { halt: Some("halt".into()), ..Order::default() }, true);
    }

    pub fn hear_doubt(&self, doubt: Doubt) {
        self.stop_reasons.lock().hear_doubt(doubt);
        self.enforce_halt();
    }

    /// Ends any doubt, once a commit has been stored.
    pub(super) fn end_doubt(&self) {
        self.stop_reasons.lock().note_stored_commit();
        self.enforce_halt();
    }

    /// What the caller must see stored before it calls [`Self::store_order`].
    pub fn prerequisite(&self, order: &Order, has_received_commit: bool) -> Option<Prerequisite> {
        let accepted = self.accepted.lock().clone();
        self.stop_reasons.lock().prerequisite(order, &accepted, has_received_commit)
    }

    /// Makes a halt, or its end, outlast this process. A resume then takes effect, unless an order has overtaken it.
    pub async fn store_order(&self, order: &Order) -> Result<(), ApiError> {
        self.amend(|accepted| accepted.halt.clone_from(&order.halt)).await?;
        let was_halted = self.permits.is_halted();
        self.stop_reasons.lock().note_stored_order(order);
        self.enforce_halt();
        if was_halted && !self.is_halted() {
            tracing::warn!("the hub has resumed this cluster");
        }
        Ok(())
    }

    pub async fn store_doubt(&self, doubt: Doubt) -> Result<(), ApiError> {
        self.hear_doubt(doubt);
        self.amend(|accepted| accepted.doubt = Some(doubt)).await
    }
}
