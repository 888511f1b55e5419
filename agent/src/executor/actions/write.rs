//! Creating, replacing, patching or removing one object, such as a child of a RabbitmqCluster. It spends no budget.

use serde_json::Value;
use shipshape_core::object::Object;
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::{Api, ApiError, Inputs},
    executor::{
        Executor,
        action::{DirectAction, StoppedBy, Terms},
        not_done::CallError,
    },
    policy::Policy,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Create,
    Replace,
    MergePatch,
    /// This is only for an object that the agent itself has made. The body is the DeleteOptions, and the answer is null.
    Delete,
}

pub struct Write<'a> {
    /// The policy that wants the write. Without one, a person has asked for it, and so a halt does not stop it.
    pub policy: Option<&'a Policy>,
    pub verb: Verb,
    /// The object's path, or its collection's for [`Verb::Create`].
    pub path: &'a str,
    pub body: &'a Value,
}

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    /// No request was sent.
    #[error("the agent has lost the Lease or is halted, or the policy has changed")]
    Dropped,
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl Write<'_> {
    pub(super) async fn send_to(&self, api: &Api) -> Result<Object, ApiError> {
        match self.verb {
            Verb::Create => api.create(self.path, self.body).await,
            Verb::Replace => api.replace(self.path, self.body).await,
            Verb::MergePatch => api.merge_patch(self.path, self.body).await,
            Verb::Delete => api.delete(self.path, self.body).await.map(|()| Object(Value::Null)),
        }
    }
}

impl Executor {
    /// Returns the object as the API server has stored it.
    pub async fn write(&self, write: Write<'_>) -> Result<Object, WriteError> {
        match Box::pin(self.execute(&write, &CancellationToken::new())).await {
            Ok(answer) => answer.map_err(WriteError::Api),
            Err(_) => Err(WriteError::Dropped),
        }
    }
}

impl DirectAction for Write<'_> {
    /// The server's answer, whatever it is. Only the caller knows what a refusal means.
    type Output = Result<Object, ApiError>;

    fn terms(&self) -> Terms<'_> {
        Terms {
            policy: self.policy,
            inputs: Inputs::none(),
            stopped_by: if self.policy.is_some() { StoppedBy::Halt } else { StoppedBy::Nothing },
            is_capped: false,
            budget: None,
            recheck_after: None,
        }
    }

    async fn send(&self, executor: &Executor) -> Result<Self::Output, CallError> {
        Ok(self.send_to(&executor.context.api).await)
    }
}
