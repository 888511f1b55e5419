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
use crate::{
    db::{
        self,
        requests::{Encoded, NewRequest},
    },
    error::CallResult,
};

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
/// The pause between two looks for answers grows by half each time, from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Questions or answers of up to this size share their statements. A larger one has its own, so that none grows too large.
const SMALL_BYTES: usize = 16 << 10;
const MOST_IN_A_STATEMENT: usize = 2000;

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
        let mut refusals = vec![];
        let mut requests = vec![];
        for (cluster, question) in questions {
            match connected.get(&cluster) {
                None => refusals.push(Some(NoAnswer::NotConnected)),
                Some(cluster) if cluster.needs_upgrade => refusals.push(Some(NoAnswer::NeedsUpgrade)),
                Some(cluster) => {
                    // The question gets its id when it is taken to be sent.
                    let question = Question { traceparent: trace::current(), ..question };
                    requests.push(NewRequest { cluster_id: cluster.id, question: question.encode_to_vec() });
                    refusals.push(None);
                }
            }
        }
        let mut request_ids = vec![];
        for some in statements(&requests, |request| request.question.len()) {
            request_ids.extend(db::requests::insert(&mut *tx, some, ANSWER_WITHIN).await?);
        }
        let asked_ids: Vec<i32> = requests.iter().map(|request| request.cluster_id).collect();
        db::sessions::wake_replicas_for(&mut *tx, &asked_ids).await?;
        tx.commit().await?;

        let mut request_ids = request_ids.into_iter();
        let results =
            refusals.into_iter().filter_map(|refusal| refusal.map(Err).or_else(|| request_ids.next().map(Ok)));
        Ok(results.collect())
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

    /// The questions that wait for each of these clusters. Nobody is waiting for one that has expired, so it is never sent.
    pub async fn take_questions_of(&self, cluster_ids: &[i32]) -> sqlx::Result<Vec<Vec<Question>>> {
        let mut by_cluster = HashMap::<i32, Vec<Question>>::new();
        for row in db::requests::take_questions(&self.pool, cluster_ids).await? {
            let question = Question::decode(row.body.as_slice()).unwrap_or_default();
            by_cluster.entry(row.cluster_id).or_default().push(Question { id: row.request_id, ..question });
        }
        Ok(cluster_ids.iter().map(|cluster_id| by_cluster.remove(cluster_id).unwrap_or_default()).collect())
    }

    /// Each answer comes with the id of the cluster that gave it.
    pub async fn note_answers(&self, answers: Vec<(i32, Answer)>) -> sqlx::Result<()> {
        let encoded = answers.into_iter().map(|(cluster_id, answer)| Encoded {
            request_id: answer.id,
            cluster_id,
            body: answer.encode_to_vec(),
        });
        for some in statements(&Vec::from_iter(encoded), |answer| answer.body.len()) {
            db::requests::store_answers(&self.pool, some).await?;
        }
        Ok(())
    }

    #[cfg(test)]
    pub async fn take_questions(&self, cluster_id: i32) -> CallResult<Vec<Question>> {
        Ok(self.take_questions_of(&[cluster_id]).await?.concat())
    }

    #[cfg(test)]
    pub async fn note_answer(&self, cluster_id: i32, answer: &Answer) -> CallResult<()> {
        Ok(self.note_answers(vec![(cluster_id, answer.clone())]).await?)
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

/// Divides `rows` among statements, and keeps their order.
fn statements<Row>(rows: &[Row], bytes: fn(&Row) -> usize) -> Vec<&[Row]> {
    let runs = rows.chunk_by(|row, next| bytes(row) <= SMALL_BYTES && bytes(next) <= SMALL_BYTES);
    runs.flat_map(|run| run.chunks(MOST_IN_A_STATEMENT)).collect()
}

fn successful(answer: Answer) -> Result<Answer, NoAnswer> {
    if answer.error.is_empty() { Ok(answer) } else { Err(NoAnswer::Failed(answer.error)) }
}
