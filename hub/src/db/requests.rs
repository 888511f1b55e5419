//! Questions for agents and their answers, both stored encoded, and what is looked up before a question is put.
//!
//! The table is nearly always empty, and then has a row for each cluster. So a statement that searches it is planned afresh
//! each time.

use std::{collections::HashMap, time::Duration};

use shipshape_crds::{PolicyKey, status::Phase};
use sqlx::PgExecutor;

use super::columns::column;

/// A question or an answer, with the id of its request.
#[derive(sqlx::FromRow)]
pub struct Encoded {
    pub request_id: i64,
    pub cluster_id: i32,
    pub body: Vec<u8>,
}

pub async fn delete_expired(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM requests WHERE expires_at < now() - interval '1 minute'").execute(executor).await?;
    Ok(())
}

pub struct ConnectedCluster {
    pub id: i32,
    pub name: String,
    pub needs_upgrade: bool,
}

/// By name.
pub async fn connected_clusters(executor: impl PgExecutor<'_>) -> sqlx::Result<HashMap<String, ConnectedCluster>> {
    let clusters = sqlx::query_as!(
        ConnectedCluster,
        r#"SELECT id AS "id!", name, needs_upgrade FROM clusters JOIN connected_clusters USING (id)"#
    )
    .fetch_all(executor)
    .await?;
    Ok(clusters.into_iter().map(|cluster| (cluster.name.clone(), cluster)).collect())
}

pub struct NewRequest {
    pub cluster_id: i32,
    pub question: Vec<u8>,
}

/// Returns the requests' ids, in their order.
pub async fn insert(
    executor: impl PgExecutor<'_>,
    requests: &[NewRequest],
    lifetime: Duration,
) -> sqlx::Result<Vec<i64>> {
    let mut ids = sqlx::query_scalar!(
        "INSERT INTO requests (cluster_id, question, expires_at)
         SELECT cluster_id, question, now() + $3::interval
         FROM unnest($1::integer[], $2::bytea[]) WITH ORDINALITY AS new (cluster_id, question, place) ORDER BY place
         RETURNING id",
        &column(requests, |request| request.cluster_id),
        column(requests, |request| request.question.as_slice()) as _,
        lifetime as _,
    )
    .fetch_all(executor)
    .await?;
    // The ids are drawn in the order of the rows, but RETURNING promises no order.
    ids.sort_unstable();
    Ok(ids)
}

/// Returns these clusters' unexpired questions, and clears them so that each is sent at most once.
pub async fn take_questions(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<Vec<Encoded>> {
    let statement = "
        WITH waiting AS (
            SELECT id, question FROM requests WHERE cluster_id = ANY($1) AND question IS NOT NULL AND expires_at > now()
            ORDER BY id FOR UPDATE
        )
        UPDATE requests SET question = NULL FROM waiting WHERE requests.id = waiting.id
        RETURNING waiting.id AS request_id, cluster_id, waiting.question AS body";
    sqlx::query_as(statement).bind(cluster_ids).persistent(false).fetch_all(executor).await
}

/// An answer is dropped if its request was for another cluster.
pub async fn store_answers(executor: impl PgExecutor<'_>, answers: &[Encoded]) -> sqlx::Result<()> {
    let statement = "
        UPDATE requests r SET answer = new.answer
        FROM unnest($1::bigint[], $2::integer[], $3::bytea[]) AS new (id, cluster_id, answer)
        WHERE (r.id, r.cluster_id) = (new.id, new.cluster_id)";
    sqlx::query(statement)
        .bind(column(answers, |answer| answer.request_id))
        .bind(column(answers, |answer| answer.cluster_id))
        .bind(column(answers, |answer| answer.body.as_slice()))
        .persistent(false)
        .execute(executor)
        .await?;
    Ok(())
}

/// Returns the answers that these requests have got, and deletes those requests.
pub async fn take_answers(executor: impl PgExecutor<'_>, request_ids: &[i64]) -> sqlx::Result<Vec<Encoded>> {
    let statement = "
        DELETE FROM requests WHERE id = ANY($1) AND answer IS NOT NULL
        RETURNING id AS request_id, cluster_id, answer AS body";
    sqlx::query_as(statement).bind(request_ids).persistent(false).fetch_all(executor).await
}

/// The names of the clusters that last said that this policy is held, in order.
pub async fn holding_clusters(
    executor: impl PgExecutor<'_>,
    key: &PolicyKey,
    is_local: bool,
) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar!(
        "SELECT DISTINCT c.name FROM statuses s JOIN clusters c ON c.id = cluster_id
         WHERE (kind, namespace, s.name, phase, local) = ($1, $2, $3, $4, $5) ORDER BY 1",
        key.kind.as_str(),
        key.namespace,
        key.name,
        Phase::Held.as_str(),
        is_local,
    )
    .fetch_all(executor)
    .await
}

/// The names of the clusters that have had an agent, in order. `among` narrows them down.
pub async fn enrolled_clusters(executor: impl PgExecutor<'_>, among: Option<&[String]>) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar!(
        "SELECT name FROM clusters WHERE uid IS NOT NULL AND ($1::text[] IS NULL OR name = ANY($1)) ORDER BY name",
        among
    )
    .fetch_all(executor)
    .await
}
