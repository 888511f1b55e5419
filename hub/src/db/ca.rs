//! How far a rotation of the CA has got, and who has followed it.

use sqlx::PgExecutor;
use uuid::Uuid;

use super::{PgConnection, columns::column, sessions::NewSession};

/// Where the replicas have agreed to be among their CAs, which are numbered from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    /// The fingerprint of CA 1. It is empty in a new database.
    pub origin: Vec<u8>,
    pub active: i32,
    pub active_fingerprint: Vec<u8>,
    /// Every CA before this one is retired.
    pub oldest_trusted: i32,
    pub is_rotating: bool,
    /// The fingerprint of the next CA, whose files an admin has made and is to give to the replicas.
    pub announced: Option<Vec<u8>>,
}

macro_rules! select_stage {
    ($locking:literal) => {
        sqlx::query_as!(
            Stage,
            r#"SELECT origin, active, active_fingerprint, oldest_trusted, announced,
                      started_at IS NOT NULL AS "is_rotating!"
               FROM ca_stage "#
                + $locking
        )
    };
}

pub async fn stage(executor: impl PgExecutor<'_>) -> sqlx::Result<Stage> {
    select_stage!("").fetch_one(executor).await
}

pub async fn lock_stage(tx: &mut PgConnection) -> sqlx::Result<Stage> {
    select_stage!("FOR UPDATE").fetch_one(tx).await
}

pub async fn set_stage(executor: impl PgExecutor<'_>, stage: &Stage) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE ca_stage SET origin = $1, active = $2, active_fingerprint = $3, oldest_trusted = $4, announced = $6,
                             activated_at = CASE WHEN active = $2 THEN activated_at ELSE now() END,
                             started_at = CASE WHEN $5 THEN coalesce(started_at, now()) END",
        stage.origin,
        stage.active,
        stage.active_fingerprint,
        stage.oldest_trusted,
        stage.is_rotating,
        stage.announced,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// When the rotation that is under way began, in Unix microseconds.
pub async fn started_at(executor: impl PgExecutor<'_>) -> sqlx::Result<Option<i64>> {
    sqlx::query_scalar!(r#"SELECT micros(started_at) AS "started_at?" FROM ca_stage"#).fetch_one(executor).await
}

/// What a replica says of its CAs.
#[derive(Clone, Debug)]
pub struct Replica {
    pub id: Uuid,
    pub name: String,
    /// The fingerprints of the CAs that it has read, in order.
    pub holds: Vec<Vec<u8>>,
    pub active: i32,
    pub oldest_trusted: i32,
    pub trouble: Option<String>,
}

/// Writes the replica's row if it has changed, and otherwise every 4 s.
pub async fn report(executor: impl PgExecutor<'_>, replica: &Replica) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO ca_replicas (id, name, holds, active, oldest_trusted, trouble)
         SELECT $1::uuid, $2::text, $3::bytea[], $4::integer, $5::integer, $6::text
         WHERE NOT EXISTS (
             SELECT FROM ca_replicas
             WHERE id = $1 AND holds = $3 AND active = $4 AND oldest_trusted = $5 AND trouble IS NOT DISTINCT FROM $6
               AND seen_at > now() - interval '4 s'
         )
         ON CONFLICT (id) DO UPDATE SET holds = $3, active = $4, oldest_trusted = $5, trouble = $6, seen_at = now()",
        replica.id,
        replica.name,
        &replica.holds,
        replica.active,
        replica.oldest_trusted,
        replica.trouble,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The replicas that have reported in the last 20 s, which is also how long a silent replica keeps its clusters.
pub async fn live_replicas(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<Replica>> {
    sqlx::query_as!(
        Replica,
        "SELECT id, name, holds, active, oldest_trusted, trouble FROM ca_replicas
         WHERE seen_at > now() - interval '20 s' ORDER BY name"
    )
    .fetch_all(executor)
    .await
}

/// Forgets the replicas with this name, and those that went long ago.
pub async fn forget_replica(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM ca_replicas WHERE name = $1 OR seen_at < now() - interval '1 hour'", name)
        .execute(executor)
        .await?;
    Ok(())
}

/// Notes the CA that each session's agent pins. The clusters' rows must be locked.
pub async fn note_clusters(executor: impl PgExecutor<'_>, sessions: &[&NewSession]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO ca_clusters (cluster_id, fingerprint)
         SELECT id, pinned FROM unnest($1::integer[], $2::bytea[]) AS t (id, pinned) JOIN clusters USING (id)
         WHERE pinned IS DISTINCT FROM (SELECT fingerprint FROM ca_clusters WHERE cluster_id = t.id)
         ON CONFLICT (cluster_id) DO UPDATE SET fingerprint = excluded.fingerprint",
        &column(sessions, |session| session.cluster_id),
        column(sessions, |session| session.ca_fingerprint.as_slice()) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub struct EnrolledCluster {
    pub name: String,
    /// The CA that its agent pins. It is empty if the agent is too old to say, and `None` if it has not been asked yet.
    pub pinned: Option<Vec<u8>>,
    pub is_connected: bool,
}

pub async fn enrolled_clusters(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<EnrolledCluster>> {
    sqlx::query_as!(
        EnrolledCluster,
        r#"SELECT name AS "name!", fingerprint AS "pinned?",
                  id IN (SELECT id FROM connected_clusters) AS "is_connected!"
           FROM clusters LEFT JOIN ca_clusters ON cluster_id = id WHERE key_hash IS NOT NULL ORDER BY name"#
    )
    .fetch_all(executor)
    .await
}

/// The CA that a client trusts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientCa {
    pub fingerprint: Vec<u8>,
    /// Whether the client named that CA. Otherwise it is the one under which the client was served.
    pub is_follower: bool,
}

/// Notes a client's call. A person who has not called for 90 days is forgotten, but a token is not.
pub async fn note_client(executor: impl PgExecutor<'_>, name: &str, ca: &ClientCa) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH forgotten AS (
             DELETE FROM ca_clients
             WHERE seen_at < now() - interval '90 days' AND name <> $1 AND name NOT IN (SELECT name FROM tokens)
         )
         INSERT INTO ca_clients (name, fingerprint, is_follower) SELECT $1::text, $2::bytea, $3::boolean
         WHERE NOT EXISTS (
             SELECT FROM ca_clients
             WHERE name = $1 AND fingerprint = $2 AND is_follower = $3 AND seen_at > now() - interval '1 s'
         )
         ON CONFLICT (name) DO UPDATE SET fingerprint = $2, is_follower = $3, seen_at = now()",
        name,
        ca.fingerprint,
        ca.is_follower,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub struct UnmovedClient {
    pub name: String,
    /// Otherwise it is a person, or a job with an identity of its own.
    pub is_token: bool,
    /// Whether its last call said which CA it has, as every client that follows a rotation does.
    pub is_follower: bool,
    /// The CA that it trusted then. This and the time are `None` for a token that has not called.
    pub pinned: Option<Vec<u8>>,
    pub seen_at_micros: Option<i64>,
}

/// The usable tokens and the people whose last call showed another CA than `active`. This includes the tokens that
/// are older than that CA and have not called.
pub async fn unmoved_clients(executor: impl PgExecutor<'_>, active: &[u8]) -> sqlx::Result<Vec<UnmovedClient>> {
    sqlx::query_as!(
        UnmovedClient,
        r#"SELECT coalesce(c.name, t.name) AS "name!", t.name IS NOT NULL AS "is_token!",
                  coalesce(c.is_follower, false) AS "is_follower!", c.fingerprint AS "pinned?",
                  micros(c.seen_at) AS "seen_at_micros?"
           FROM ca_clients c FULL JOIN tokens t ON t.name = c.name
           WHERE coalesce(c.fingerprint <> $1, t.created_at < (SELECT activated_at FROM ca_stage))
             AND NOT coalesce(t.revoked OR t.expires_at < now(), false)
           ORDER BY 1"#,
        active
    )
    .fetch_all(executor)
    .await
}

/// Notes that every join token so far pins an older CA than the active one.
pub async fn outdate_join_tokens(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO ca_join_tokens SELECT hash FROM join_tokens UNION SELECT hash FROM fleet_tokens ORDER BY 1
         ON CONFLICT DO NOTHING"
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub struct OutdatedJoinToken {
    /// Its own name, or that of its one cluster.
    pub name: String,
    pub is_for_one_cluster: bool,
}

/// The join tokens that pin an older CA, and with which a cluster could still enrol.
pub async fn outdated_join_tokens(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<OutdatedJoinToken>> {
    sqlx::query_as!(
        OutdatedJoinToken,
        r#"SELECT name AS "name!", true AS "is_for_one_cluster!"
           FROM join_tokens JOIN ca_join_tokens USING (hash) JOIN clusters ON id = cluster_id
           WHERE used_by IS NULL AND expires_at > now()
           UNION ALL
           SELECT name, false FROM fleet_tokens JOIN ca_join_tokens USING (hash)
           WHERE NOT revoked AND expires_at > now() AND enrolled < max_clusters
           ORDER BY 1"#
    )
    .fetch_all(executor)
    .await
}

/// Makes the join tokens that pin an older CA expire now.
pub async fn expire_outdated_join_tokens(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH outdated AS (DELETE FROM ca_join_tokens RETURNING hash),
         single AS (UPDATE join_tokens SET expires_at = now() WHERE hash IN (TABLE outdated) AND expires_at > now())
         UPDATE fleet_tokens SET expires_at = now() WHERE hash IN (TABLE outdated) AND expires_at > now()"
    )
    .execute(executor)
    .await?;
    Ok(())
}
