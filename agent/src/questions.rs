//! Answers what clients ask of this cluster through the hub.

use std::{sync::Arc, time::Duration};

use prost::Message;
use shipshape_core::object::{ObjectKey, Resource};
use shipshape_crds::{Document, Kind, PolicyKey, Problem, Spec};
use shipshape_proto::v1::{
    self, Answer, DraftedWorkloads, ExplainQuestion, PlanItem, PlanQuestion, Question, RestoreOptions,
    question::Subject,
};
use shipshape_transport::{LARGEST_MESSAGE, trace};
use tracing::Instrument;

use crate::{
    cleanup::{ApprovalError, Cleanup, ExplainError, Explained, PlanError},
    cluster::Api,
    config::Config,
    doctor,
    error::Cause,
    executor::{Executor, RestoreError},
    pods::Sizer,
    policy::PolicyId,
    rabbitmq,
    volumes::{self, VolumeError},
};

/// The hub stops waiting soon after this.
const ANSWER_WITHIN: Duration = Duration::from_secs(28);
/// A restore that takes longer goes on, and the client asks again.
const RESTORE_ANSWER_WITHIN: Duration = Duration::from_secs(20);
/// The workloads that do not fit in one answer go in the next. The hub asks for those only after an answer that is at
/// least half as large as this.
const MOST_DRAFTED_BYTES: usize = LARGEST_MESSAGE / 2;
/// This holds about 200,000 objects.
const MOST_PLAN_BYTES: usize = LARGEST_MESSAGE / 4 * 3;

/// Why a question has no answer. The client is shown the text.
#[derive(Debug, thiserror::Error)]
enum AnswerError {
    #[error("it took more than {}s", ANSWER_WITHIN.as_secs())]
    TimedOut,
    /// A newer hub has asked something that this release does not know.
    #[error("this agent is too old for that")]
    UnknownSubject,
    #[error(transparent)]
    UnknownPolicyKind(Cause),
    #[error(transparent)]
    NotJson(#[from] serde_json::Error),
    #[error("this agent would reject it: {0}")]
    Rejected(#[from] Problem),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Explain(#[from] ExplainError),
    #[error(transparent)]
    Approval(#[from] ApprovalError),
    #[error(transparent)]
    Restore(#[from] RestoreError),
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error("{0}")]
    Sizing(String),
}

impl AnswerError {
    fn sizing(error: impl ToString) -> Self {
        Self::Sizing(error.to_string())
    }
}

/// The parts of a leader that have the answers.
#[derive(Clone, Copy)]
pub struct Respondent<'a> {
    pub api: &'a Api,
    pub config: &'a Config,
    pub cleanup: &'a Cleanup,
    pub sizer: &'a Sizer,
    pub rabbitmq: &'a rabbitmq::Context,
    pub executor: &'a Arc<Executor>,
}

fn policy_key(key: Option<v1::PolicyKey>) -> Result<PolicyKey, AnswerError> {
    let v1::PolicyKey { kind, namespace, name } = key.unwrap_or_default();
    let kind = kind.parse::<Kind>().map_err(|error| AnswerError::UnknownPolicyKind(error.into()))?;
    Ok(PolicyKey { kind, namespace, name })
}

impl Respondent<'_> {
    pub async fn answer(self, Question { id, subject, traceparent, restore_options }: Question) -> Answer {
        let span = trace::continued(tracing::info_span!(target: trace::ONLY, "answer"), &traceparent);
        let answering = self.answer_subject(subject, restore_options.unwrap_or_default());
        let answered = tokio::time::timeout(ANSWER_WITHIN, answering.instrument(span)).await;
        let answer = match answered.unwrap_or(Err(AnswerError::TimedOut)) {
            Ok(answer) => answer,
            Err(error) => Answer { error: error.to_string(), ..Answer::default() },
        };
        Answer { id, at: Some(self.api.now().into()), ..answer }
    }

    async fn answer_subject(
        self,
        subject: Option<Subject>,
        restore_options: RestoreOptions,
    ) -> Result<Answer, AnswerError> {
        match subject.ok_or(AnswerError::UnknownSubject)? {
            Subject::Plan(question) => self.plan(question).await,
            Subject::Explain(question) => self.explain(question).await,
            Subject::Restore(archive) => self.restore(archive, restore_options).await,
            Subject::Volumes(_) => Ok(Answer { volumes: volumes::list(self.api).await?, ..Answer::default() }),
            Subject::FreeVolume(name) => {
                let message = volumes::free(self.api, self.executor, &name).await?;
                Ok(Answer { message, ..Answer::default() })
            }
            Subject::Diagnose(_) => {
                let checks = doctor::examine(self.config, self.api).await;
                Ok(Answer { checks, ..Answer::default() })
            }
            Subject::ComingWithinSeconds(seconds) => {
                Ok(Answer { coming: self.cleanup.coming(seconds), ..Answer::default() })
            }
            Subject::Hold(question) => {
                let policy = PolicyId { key: policy_key(question.key)?, is_local: question.local };
                let listing = self.cleanup.list_hold(policy, question.most_objects as usize)?;
                Ok(Answer { hold: Some(listing), ..Answer::default() })
            }
            Subject::Approval(question) => {
                let policy = PolicyId { key: policy_key(question.key)?, is_local: question.local };
                let message = self.cleanup.approve(policy, &question.listing_id, question.immediate).await?;
                Ok(Answer { message, ..Answer::default() })
            }
        }
    }

    async fn restore(self, archive: String, options: RestoreOptions) -> Result<Answer, AnswerError> {
        let Some(report) = self.executor.restore(archive, options, RESTORE_ANSWER_WITHIN).await? else {
            return Ok(Answer { is_running: true, ..Answer::default() });
        };
        let error = match report.objects.as_slice() {
            _ if report.failures == 0 => String::new(),
            [only] => only.message.clone(),
            all => format!("{} of its {} objects could not be restored", report.failures, all.len()),
        };
        Ok(Answer { restored: report.objects, error, ..Answer::default() })
    }

    /// Each document is a policy's manifest in JSON.
    async fn plan(self, question: PlanQuestion) -> Result<Answer, AnswerError> {
        let mut documents = vec![];
        for text in &question.documents {
            documents.push(Document::parse(&serde_json::from_str(text)?)?);
        }
        let with_drafts = self.sizer.policies_with_drafts(&documents);
        let mut cleanups = self.cleanup.plan(&documents, &question.keeps_holds, question.list_all).await?.into_iter();
        let mut answer = Answer::default();
        let mut objects = vec![];
        for (index, document) in (0..).zip(&documents) {
            let Document { key, spec, .. } = document;
            let mut item = match spec {
                Spec::Gc(_) => cleanups.next().unwrap_or_default(),
                Spec::PodResources(_) | Spec::Rightsizing(_) => {
                    let advised = question.advice.iter().find(|advised| advised.document == index);
                    let advice = advised.map(|advised| advised.workloads.as_slice()).unwrap_or_default();
                    let room = MOST_DRAFTED_BYTES.saturating_sub(answer.encoded_len());
                    let planning = self.sizer.plan(key, &with_drafts, advice, room, question.list_all);
                    let plan = planning.await.map_err(AnswerError::sizing)?;
                    if let Some(workloads) = plan.unadvised {
                        answer.drafted.push(DraftedWorkloads { document: index, workloads });
                    }
                    plan.item
                }
                Spec::Rabbitmq(_) => rabbitmq::plan(self.rabbitmq, key, spec).await,
                Spec::Budget(_) => continue,
            };
            objects.push(std::mem::take(&mut item.objects));
            answer.plan.push(PlanItem { policy: key.path(), ..item });
        }
        // The objects get what room is left, so that they never crowd out a workload that needs advice.
        if question.list_all {
            let room = MOST_PLAN_BYTES.saturating_sub(answer.encoded_len());
            for (item, objects) in answer.plan.iter_mut().zip(objects) {
                item.objects = objects;
            }
            PlanItem::fit_objects(&mut answer.plan, room);
        }
        Ok(answer)
    }

    /// Clean-up policies may target any kind. Sizing policies have a say only about pods and workloads.
    async fn explain(self, question: ExplainQuestion) -> Result<Answer, AnswerError> {
        let Explained { resource, mut explanations } = self.cleanup.explain(&question).await?;
        let key = ObjectKey { namespace: question.namespace.into(), name: question.name.into() };
        let mut workload = format!("{}/{}", resource.kind, key.name);
        if resource == Resource::pods() {
            let sizing = self.sizer.explain(&key).await.map_err(AnswerError::sizing)?;
            explanations.extend(sizing);
            workload = self.sizer.workload_of(&key).await.unwrap_or_default();
        } else if resource.namespaced {
            let sizing = self.sizer.explain_workload(&key.namespace, &workload).await.map_err(AnswerError::sizing)?;
            explanations.extend(sizing);
        }
        Ok(Answer { explanations, workload, ..Answer::default() })
    }
}
