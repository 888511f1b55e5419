//! The selectors of the halts in force, and each cluster's mark of whether it is halted.

use shipshape_crds::selector::ClusterSelector;
use sqlx::PgExecutor;

use super::{PgConnection, columns::column};

/// Halts have a lock of their own, so that none waits for an apply. Take it before any cluster's row.
pub async fn lock(tx: &mut PgConnection) -> sqlx::Result<()> {
    sqlx::query!("LOCK TABLE halts IN EXCLUSIVE MODE").execute(tx).await?;
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Halt,
    Resume,
}

/// Gives the order to each of these clusters that is not under it already, but resumes none that needs an upgrade.
/// Rows are locked in order of id.
pub async fn mark(tx: &mut PgConnection, cluster_ids: &[i32], order: Order, traceparent: &str) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET halted = $2, halt_serial = halt_serial + 1, halt_traceparent = $3,
             halt_ids = CASE WHEN $2 THEN gen_random_uuid()::text || halt_ids ELSE halt_ids END
         WHERE id IN (SELECT id FROM clusters WHERE id = ANY($1) AND halted <> $2 AND ($2 OR NOT needs_upgrade)
                      ORDER BY id FOR NO KEY UPDATE)",
        cluster_ids,
        order == Order::Halt,
        traceparent,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// The ids of those of these clusters that are halted.
pub async fn halted_among(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!("SELECT id FROM clusters WHERE id = ANY($1) AND halted", cluster_ids).fetch_all(executor).await
}

pub async fn in_force(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<ClusterSelector>> {
    let selectors = sqlx::query_scalar!("SELECT selector FROM halts").fetch_all(executor).await?;
    selectors.iter().map(|text| super::selector(text)).collect()
}

pub async fn insert(executor: impl PgExecutor<'_>, halt: &ClusterSelector) -> sqlx::Result<()> {
    sqlx::query!("INSERT INTO halts VALUES ($1) ON CONFLICT DO NOTHING", halt.to_string()).execute(executor).await?;
    Ok(())
}

/// Deletes a halt, unless one of the clusters that it selects is still halted.
pub async fn delete_if_resumed(
    executor: impl PgExecutor<'_>,
    halt: &ClusterSelector,
    selected_ids: &[i32],
) -> sqlx::Result<()> {
    sqlx::query!(
        "DELETE FROM halts WHERE selector = $1 AND NOT EXISTS (SELECT FROM clusters WHERE id = ANY($2) AND halted)",
        halt.to_string(),
        selected_ids,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub struct ClusterHalt {
    pub cluster: String,
    pub is_halted: bool,
    /// Whether the agent has confirmed the last order.
    pub is_confirmed: bool,
    pub is_connected: bool,
    pub needs_upgrade: bool,
}

pub async fn states(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<Vec<ClusterHalt>> {
    sqlx::query_as!(
        ClusterHalt,
        r#"SELECT name AS cluster, halted AS is_halted, halt_confirmed = halt_serial AS "is_confirmed!",
                  id IN (TABLE connected_clusters) AS "is_connected!", needs_upgrade
           FROM clusters WHERE id = ANY($1) ORDER BY name"#,
        cluster_ids
    )
    .fetch_all(executor)
    .await
}

/// Whether one of these clusters is connected, and has yet to confirm its last order. With `= ANY`, a plan may go through all
/// the ids for each cluster.
pub async fn is_any_awaited(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (
               SELECT FROM clusters JOIN connected_clusters USING (id) JOIN unnest($1::integer[]) AS id USING (id)
               WHERE halt_confirmed <> halt_serial
           ) AS "is_awaited!""#,
        cluster_ids
    )
    .fetch_one(executor)
    .await
}

/// An agent's word that it has obeyed the halt or the resume with this serial.
pub struct Confirmation {
    pub cluster_id: i32,
    pub serial: i64,
}

/// Ignores a serial that is not that of its cluster's last order. The ids of the last 100 halts are kept, so that a halt
/// which a restored cluster names is known to have been lifted. Rows are locked in order of id.
pub async fn confirm(executor: impl PgExecutor<'_>, confirmations: &[Confirmation]) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET halt_confirmed = halt_serial, halt_ids = halt_ids[:100]
         WHERE id IN (
             SELECT id FROM clusters c JOIN unnest($1::integer[], $2::bigint[]) AS said (cluster_id, serial) ON id = cluster_id
             WHERE halt_serial = serial AND halt_confirmed <> serial ORDER BY id FOR NO KEY UPDATE OF c
         )",
        &column(confirmations, |confirmation| confirmation.cluster_id),
        &column(confirmations, |confirmation| confirmation.serial),
    )
    .execute(executor)
    .await?;
    Ok(())
}
