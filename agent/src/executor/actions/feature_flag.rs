//! Enabling one feature flag of a RabbitMQ cluster. It cannot be undone, so a freeze stops it too.

use crate::{
    cluster::Inputs,
    executor::{
        Executor, NotDone,
        action::{DirectAction, StoppedBy, Terms},
        not_done::CallError,
    },
    policy::Policy,
    rabbitmq::Management,
};

pub struct EnableFeatureFlag<'a> {
    pub policy: &'a Policy,
    pub broker: &'a Management,
    pub flag: &'a str,
}

impl DirectAction for EnableFeatureFlag<'_> {
    type Output = ();

    fn terms(&self) -> Terms<'_> {
        Terms {
            policy: Some(self.policy),
            inputs: Inputs::none(),
            stopped_by: StoppedBy::HaltOrFreeze,
            is_capped: false,
            budget: None,
            recheck_after: None,
        }
    }

    async fn send(&self, _: &Executor) -> Result<(), CallError> {
        self.broker.enable(self.flag).await.map_err(|error| NotDone::Failed(error.to_string()).into())
    }
}
