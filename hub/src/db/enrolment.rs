//! What binds a cluster to its name: its join token, the UID of its kube-system namespace, and its agent's key.

use sqlx::PgExecutor;

use super::{PgConnection, columns::column};

/// A cluster whose agent has proved who it is.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub id: i32,
    pub name: String,
    pub uid: String,
}

/// What an agent presents of itself.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    /// The UID of its cluster's kube-system namespace.
    pub uid: &'a str,
    /// The SHA-256 of its public key.
    pub key_hash: &'a [u8],
}

/// The join token of one cluster.
pub struct JoinToken {
    pub cluster_id: i32,
    pub cluster_name: String,
    /// The UID with which the cluster has enrolled before, if it has.
    pub cluster_uid: Option<String>,
    /// The hash of the key that has used the token, if one has.
    pub used_by: Option<Vec<u8>>,
    pub is_expired: bool,
}

/// Locks the token and its cluster.
pub async fn lock_join_token(tx: &mut PgConnection, hash: &[u8]) -> sqlx::Result<Option<JoinToken>> {
    sqlx::query_as!(
        JoinToken,
        r#"SELECT cluster_id, name AS cluster_name, uid AS cluster_uid, used_by, expires_at < now() AS "is_expired!"
           FROM clusters JOIN join_tokens ON cluster_id = id WHERE hash = $1 FOR UPDATE"#,
        hash
    )
    .fetch_optional(tx)
    .await
}

/// The name under which a cluster other than `cluster_id` has enrolled with this UID.
pub async fn other_name(executor: impl PgExecutor<'_>, uid: &str, cluster_id: i32) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar!("SELECT name FROM clusters WHERE uid = $1 AND id <> $2", uid, cluster_id)
        .fetch_optional(executor)
        .await
}

/// Spends a cluster's join token, and binds the cluster to `identity`. Its earlier key is revoked, and its session ends.
pub async fn spend_join_token(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    identity: Identity<'_>,
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH spent AS (UPDATE join_tokens SET used_by = $3 WHERE cluster_id = $1),
         replaced AS (
             INSERT INTO revoked_keys SELECT key_hash FROM clusters WHERE id = $1 AND key_hash <> $3 ON CONFLICT DO NOTHING
         )
         UPDATE clusters SET uid = $2, key_hash = $3, stranger = false, session_id = NULL, session_replica = NULL
         WHERE id = $1",
        cluster_id,
        identity.uid,
        identity.key_hash,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The cluster with this name, if it last enrolled with this key.
pub async fn find(executor: impl PgExecutor<'_>, name: &str, key_hash: &[u8]) -> sqlx::Result<Option<Cluster>> {
    // A cluster gets its key and its UID together.
    sqlx::query_as!(
        Cluster,
        r#"SELECT id, name, uid AS "uid!" FROM clusters WHERE name = $1 AND key_hash = $2"#,
        name,
        key_hash
    )
    .fetch_optional(executor)
    .await
}

/// The cluster that a certificate names, and the SHA-256 of the certificate's key.
pub struct ClaimedKey {
    pub cluster: String,
    pub key_hash: [u8; 32],
}

/// Works as [`find`] does for each claim, and answers in the same order.
pub async fn find_each(executor: impl PgExecutor<'_>, claims: &[ClaimedKey]) -> sqlx::Result<Vec<Option<Cluster>>> {
    let rows = sqlx::query!(
        r#"SELECT c.id AS "id?", c.name AS "name?", c.uid AS "uid?"
           FROM unnest($1::text[], $2::bytea[]) WITH ORDINALITY AS claim (name, key_hash, position)
           LEFT JOIN LATERAL (
               SELECT id, name, uid FROM clusters WHERE name = claim.name AND key_hash = claim.key_hash LIMIT 1
           ) c ON true
           ORDER BY position"#,
        column(claims, |claim| &claim.cluster) as _,
        column(claims, |claim| claim.key_hash.as_slice()) as _,
    )
    .fetch_all(executor)
    .await?;
    Ok(rows.into_iter().map(|row| Some(Cluster { id: row.id?, name: row.name?, uid: row.uid? })).collect())
}

pub struct NewestAdvice {
    pub cluster_id: i32,
    /// This is 0 if the cluster has no advice.
    pub serial: i64,
}

/// Finds a cluster as [`find`] does, and reads its newest advice's serial in the same round trip.
pub async fn newest_advice(
    executor: impl PgExecutor<'_>,
    name: &str,
    key_hash: &[u8],
) -> sqlx::Result<Option<NewestAdvice>> {
    sqlx::query_as!(
        NewestAdvice,
        r#"SELECT id AS cluster_id, (SELECT coalesce(max(serial), 0) FROM workloads WHERE cluster_id = id) AS "serial!"
           FROM clusters WHERE name = $1 AND key_hash = $2"#,
        name,
        key_hash,
    )
    .fetch_optional(executor)
    .await
}

/// Whether the key has been revoked, and no cluster has the UID now.
pub async fn was_removed(executor: impl PgExecutor<'_>, identity: Identity<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (SELECT FROM revoked_keys WHERE key_hash = $1) AND NOT EXISTS (SELECT FROM clusters WHERE uid = $2)
               AS "was_removed!""#,
        identity.key_hash,
        identity.uid,
    )
    .fetch_one(executor)
    .await
}

/// Whether the key has been revoked, or some cluster has enrolled with this name or this UID.
pub async fn is_known(executor: impl PgExecutor<'_>, name: &str, identity: Identity<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (SELECT FROM revoked_keys WHERE key_hash = $2)
               OR EXISTS (SELECT FROM clusters WHERE (name = $1 AND uid IS NOT NULL) OR uid = $3) AS "is_known!""#,
        name,
        identity.key_hash,
        identity.uid,
    )
    .fetch_one(executor)
    .await
}

/// Binds a cluster that enrolled in another database to `identity`. It then needs adoption.
pub async fn bind_stranger(executor: impl PgExecutor<'_>, cluster_id: i32, identity: Identity<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET uid = $2, key_hash = $3, stranger = true WHERE id = $1",
        cluster_id,
        identity.uid,
        identity.key_hash,
    )
    .execute(executor)
    .await?;
    Ok(())
}
