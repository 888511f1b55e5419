//! Questions for agents. They pass through the database, so that any replica can ask any cluster.

#[cfg(test)]
mod tests;

use std::{collections::HashMap, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use prost::Message;
use shipshape_crds::PolicyKey;
use shipshape_proto::v1::{Answer, Question, question::Subject};
use shipshape_transport::trace;
use tokio::time::Instant;

use super::{Service, statuses::Origin};
use crate::{db, error::CallResult};

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
/// The pause between two looks for answers grows by half each time, from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Why a question got no good answer. Its text is for the user.
#[derive(Debug, thiserror::Error)]
pub enum NoAnswer {
    #[error("the cluster is not connected")]
    NotConnected,
    /// Such an agent would ignore parts of a question, such as the caller's confinement to namespaces.
    #[error("its agent needs an upgrade")]
    NeedsUpgrade,
    #[error("the cluster did not answer in {ANSWER_WITHIN:?}")]
    TimedOut,
    #[error(transparent)]
    Undecodable(#[from] prost::DecodeError),
    /// The agent answered with this error.
    #[error("{0}")]
    Failed(String),
}

impl Service {
    /// Puts each question to the cluster with that name, all at once. The results are in the order of the questions.
    pub async fn ask(&self, questions: Vec<(String, Subject)>) -> CallResult<Vec<Result<Answer, NoAnswer>>> {
        let question = |subject| Question { subject: Some(subject), ..Question::default() };
        let questions = questions.into_iter().map(|(cluster, subject)| (cluster, question(subject))).collect();
        let answers = self.exchange(questions).await?;
        Ok(answers.into_iter().map(|answer| successful(answer?)).collect())
    }

    /// Like [`Self::ask`], but an answer that has an error is returned whole.
    pub(super) async fn exchange(
        &self,
        questions: Vec<(String, Question)>,
    ) -> CallResult<Vec<Result<Answer, NoAnswer>>> {
        let request_ids = self.post_questions(questions).await?;
        let mut answers = self.wait_for_answers(request_ids.iter().flatten().copied().collect()).await?;
        let results = request_ids.into_iter().map(|id| answers.remove(&id?).unwrap_or(Err(NoAnswer::TimedOut)));
        Ok(results.collect())
    }

    /// Returns the id of each question's request, or why the cluster cannot be asked.
    async fn post_questions(&self, questions: Vec<(String, Question)>) -> sqlx::Result<Vec<Result<i64, NoAnswer>>> {
        let mut tx = self.pool.begin().await?;
        db::requests::delete_expired(&mut *tx).await?;
        let connected = db::requests::connected_clusters(&mut *tx).await?;
        let mut request_ids = vec![];
        let mut asked_ids = vec![];
        for (cluster, question) in questions {
            let Some(cluster) = connected.get(&cluster) else {
                request_ids.push(Err(NoAnswer::NotConnected));
                continue;
            };
            if cluster.needs_upgrade {
                request_ids.push(Err(NoAnswer::NeedsUpgrade));
                continue;
            }
            // The question gets its id when it is taken to be sent.
            let question = Question { traceparent: trace::current(), ..question };
            let request_id =
                db::requests::insert(&mut *tx, cluster.id, &question.encode_to_vec(), ANSWER_WITHIN).await?;
            request_ids.push(Ok(request_id));
            asked_ids.push(cluster.id);
        }
        db::sessions::wake_replicas_for(&mut *tx, &asked_ids).await?;
        tx.commit().await?;
        Ok(request_ids)
    }

    /// Returns the answers that come in time, by the id of their request.
    async fn wait_for_answers(&self, mut waiting: Vec<i64>) -> sqlx::Result<HashMap<i64, Result<Answer, NoAnswer>>> {
        let deadline = Instant::now() + ANSWER_WITHIN;
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        let mut pauses = backoff.with_factor(1.5).without_max_times().build();
        let mut answers = HashMap::new();
        while !waiting.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
            for answer in db::requests::take_answers(&self.pool, &waiting).await? {
                answers.insert(answer.request_id, Answer::decode(answer.body.as_slice()).map_err(NoAnswer::from));
            }
            waiting.retain(|request_id| !answers.contains_key(request_id));
        }
        Ok(answers)
    }

    /// The questions that wait for this cluster. Nobody is waiting for one that has expired, so it is never sent.
    pub async fn take_questions(&self, cluster_id: i32) -> CallResult<Vec<Question>> {
        let rows = db::requests::take_questions(&self.pool, cluster_id).await?;
        let questions = rows.into_iter().map(|row| {
            let question = Question::decode(row.body.as_slice()).unwrap_or_default();
            Question { id: row.request_id, ..question }
        });
        Ok(questions.collect())
    }

    pub async fn note_answer(&self, cluster_id: i32, answer: &Answer) -> CallResult<()> {
        Ok(db::requests::store_answer(&self.pool, answer.id, cluster_id, &answer.encode_to_vec()).await?)
    }

    /// By the cluster's name.
    pub(super) async fn connected_cluster_ids(&self) -> sqlx::Result<HashMap<String, i32>> {
        let connected = db::requests::connected_clusters(&self.pool).await?;
        Ok(connected.into_iter().map(|(name, cluster)| (name, cluster.id)).collect())
    }

    /// The names of the clusters that last said that this policy is held.
    pub(super) async fn holding(&self, key: &PolicyKey, origin: Origin) -> CallResult<Vec<String>> {
        let is_local = origin == Origin::Local;
        Ok(db::requests::holding_clusters(&self.pool, key, is_local).await?)
    }

    /// The names of the clusters that have had an agent. `among` narrows them down.
    pub(super) async fn enrolled_clusters(&self, among: Option<&[String]>) -> sqlx::Result<Vec<String>> {
        db::requests::enrolled_clusters(&self.pool, among).await
    }
}

fn successful(answer: Answer) -> Result<Answer, NoAnswer> {
    if answer.error.is_empty() { Ok(answer) } else { Err(NoAnswer::Failed(answer.error)) }
}
