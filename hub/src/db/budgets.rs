//! What each budget has spent, and the clusters that wait for it. Times are Unix microseconds.

use shipshape_core::permits::Lane;
use shipshape_crds::budget::BudgetSpec;
use sqlx::{PgExecutor, types::Json};

use super::{PgConnection, columns::column, placement::Changed};

/// A lane is stored as its number in shipshape.v1.Lane.
fn lane_number(lane: Lane) -> i16 {
    match lane {
        Lane::Deletions => 1,
        Lane::PodChanges => 2,
    }
}

/// Gives a budget a row for each lane. A budget that has them keeps what it has spent.
pub async fn open_lanes(executor: impl PgExecutor<'_>, policy_id: i32) -> sqlx::Result<()> {
    let lanes = Lane::ALL.map(lane_number);
    sqlx::query!(
        "INSERT INTO budget_lanes (policy_id, lane) SELECT $1::integer, unnest($2::smallint[]) ON CONFLICT DO NOTHING",
        policy_id,
        lanes.as_slice(),
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// A budget that lets its clusters delete while they are out of contact with the hub.
pub struct OfflineBudget {
    pub name: String,
    pub spec: Json<BudgetSpec>,
    /// How many clusters have the budget.
    pub clusters: i64,
}

/// The budgets with an offline rate that a change may have affected.
pub async fn with_offline_rate(
    executor: impl PgExecutor<'_>,
    changed: Changed<'_>,
) -> sqlx::Result<Vec<OfflineBudget>> {
    sqlx::query_as!(
        OfflineBudget,
        r#"SELECT name, document -> 'spec' AS "spec!: Json<BudgetSpec>",
                  (SELECT count(*) FROM assignments WHERE policy_id = p.id) AS "clusters!"
           FROM policies p JOIN revisions r ON r.id = p.revision_id
           WHERE offline > 0 AND (p.id = ANY($1) OR p.id IN (SELECT policy_id FROM assignments WHERE cluster_id = $2))"#,
        changed.policy_ids(),
        changed.cluster_id(),
    )
    .fetch_all(executor)
    .await
}

/// A cluster has a budget.
pub struct Membership {
    pub cluster_id: i32,
    pub policy_id: i32,
}

/// Locks one lane of each budget that any of these clusters has, in a fixed order. The offset keeps this a look-up of each
/// cluster's assignments.
pub async fn lock_lanes(tx: &mut PgConnection, cluster_ids: &[i32], lane: Lane) -> sqlx::Result<Vec<Membership>> {
    sqlx::query_as!(
        Membership,
        r#"SELECT asking.id AS "cluster_id!", l.policy_id AS "policy_id!" FROM unnest($1::integer[]) AS asking (id),
           LATERAL (SELECT policy_id FROM assignments WHERE cluster_id = asking.id OFFSET 0) a
           JOIN budget_lanes l USING (policy_id)
           WHERE lane = $2 ORDER BY l.policy_id FOR UPDATE OF l"#,
        cluster_ids,
        lane_number(lane),
    )
    .fetch_all(tx)
    .await
}

/// One lane of one budget.
pub struct BudgetLane {
    pub policy_id: i32,
    pub name: String,
    pub paid_until: i64,
    /// The rate at which `paid_until` was run up.
    pub per_second: f64,
    pub spec: Json<BudgetSpec>,
    /// The sum of the offline rates that the budget's clusters may be using.
    pub set_aside: f64,
    pub offline_clusters: i64,
}

pub async fn lanes(tx: &mut PgConnection, policy_ids: &[i32], lane: Lane) -> sqlx::Result<Vec<BudgetLane>> {
    sqlx::query_as!(
        BudgetLane,
        r#"SELECT l.policy_id, p.name, paid_until, per_second, document -> 'spec' AS "spec!: Json<BudgetSpec>",
                  aside.set_aside AS "set_aside!", aside.offline_clusters AS "offline_clusters!"
           FROM budget_lanes l JOIN policies p ON p.id = l.policy_id JOIN revisions r ON r.id = p.revision_id,
           LATERAL (
               SELECT coalesce(sum(rate), 0) AS set_aside, count(*) AS offline_clusters FROM (
                   SELECT max(set_aside) AS rate FROM (
                       SELECT cluster_id, set_aside FROM assignments WHERE policy_id = p.id AND set_aside > 0
                       UNION ALL SELECT id, foreign_offline FROM clusters JOIN assignments ON cluster_id = id
                       WHERE policy_id = p.id AND foreign_offline > 0
                   ) known GROUP BY cluster_id
               ) rates
           ) aside
           WHERE l.policy_id = ANY($1) AND lane = $2 ORDER BY l.policy_id"#,
        policy_ids,
        lane_number(lane),
    )
    .fetch_all(tx)
    .await
}

/// A cluster's place in the line for a budget.
#[derive(Clone, Copy)]
pub struct Place {
    pub cluster_id: i32,
    pub policy_id: i32,
    /// When the cluster began to wait.
    pub since: i64,
    /// When it loses the place, unless it has asked again.
    pub until: i64,
}

/// The places in these budgets' lines that had not expired when the transaction began.
pub async fn places(tx: &mut PgConnection, policy_ids: &[i32], lane: Lane) -> sqlx::Result<Vec<Place>> {
    sqlx::query_as!(
        Place,
        "SELECT cluster_id, policy_id, since, until FROM budget_lines
         WHERE policy_id = ANY($1) AND lane = $2 AND until > (SELECT micros(now()))",
        policy_ids,
        lane_number(lane),
    )
    .fetch_all(tx)
    .await
}

/// A cluster that asks for permits.
pub struct Requester {
    pub cluster_id: i32,
    /// The time by the database's clock, which all replicas share. It is the same for all that are read together.
    pub now: i64,
    /// Whether the cluster is halted, needs an upgrade, or may have budgets from another database.
    pub is_barred: bool,
    /// Whether its agent has accepted its newest generation.
    pub is_in_step: bool,
}

pub async fn requesters(tx: &mut PgConnection, cluster_ids: &[i32]) -> sqlx::Result<Vec<Requester>> {
    sqlx::query_as!(
        Requester,
        r#"SELECT id AS "cluster_id!", (SELECT micros(clock_timestamp())) AS "now!",
                  halted OR needs_upgrade OR stranger OR foreign_generation IS NOT NULL AS "is_barred!",
                  accepted_generation >= generation AS "is_in_step!"
           FROM clusters WHERE id = ANY($1)"#,
        cluster_ids,
    )
    .fetch_all(tx)
    .await
}

/// Stores what each of `budgets` has spent, and each of `places`. No two of those may be the same cluster's.
pub async fn debit(tx: &mut PgConnection, lane: Lane, budgets: &[BudgetLane], places: &[Place]) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH placed AS (
             INSERT INTO budget_lines (lane, cluster_id, policy_id, since, until)
             SELECT $4::smallint, * FROM unnest($5::integer[], $6::integer[], $7::bigint[], $8::bigint[])
             ON CONFLICT (cluster_id, lane) DO UPDATE
             SET policy_id = excluded.policy_id, since = excluded.since, until = excluded.until
         )
         UPDATE budget_lanes l SET paid_until = debit.paid_until, per_second = debit.per_second
         FROM unnest($1::integer[], $2::bigint[], $3::float8[]) AS debit (id, paid_until, per_second)
         WHERE policy_id = debit.id AND lane = $4 AND (l.paid_until, l.per_second) <> (debit.paid_until, debit.per_second)",
        &column(budgets, |budget| budget.policy_id),
        &column(budgets, |budget| budget.paid_until),
        &column(budgets, |budget| budget.per_second),
        lane_number(lane),
        &column(places, |place| place.cluster_id),
        &column(places, |place| place.policy_id),
        &column(places, |place| place.since),
        &column(places, |place| place.until),
    )
    .execute(tx)
    .await?;
    Ok(())
}
