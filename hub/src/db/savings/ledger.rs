//! Writes the ledger: each account's present rate, the spans of its earlier ones, and the harm.
//!
//! A rate changes only under its cluster's lock, and only just after [`settle`] has turned its past into a span.

use std::time::Duration;

use serde::Serialize;
use sqlx::{PgExecutor, types::Json};
use uuid::Uuid;

use super::Account;
use crate::db::{columns::column, inventory::WorkloadKey};

/// The first key of the advisory lock on a cluster's rates.
const RATE_LOCKS: i32 = 21_340;

/// The grain of a span that is not merged any further. `saving_grain` gives it to a span of 31 days or more.
const MONTH_GRAIN: i32 = 31 * 86_400;

/// The rate of one of a workload's accounts.
#[derive(PartialEq)]
pub struct RateRow {
    pub account_id: Uuid,
    pub cpu: f64,
    pub memory: f64,
}

#[derive(Serialize)]
struct AccountRow<'a> {
    id: Uuid,
    #[serde(flatten)]
    account: &'a Account,
}

#[derive(Clone, Copy, Serialize)]
pub enum HarmKind {
    Rollback,
    OomKill,
}

#[derive(Serialize)]
pub struct HarmRow {
    #[serde(flatten)]
    pub account: Account,
    pub kind: HarmKind,
    /// It tells the harm from the workload's others of its kind.
    pub id: String,
    pub at: i64,
}

/// The unit of time by which short spans are merged.
#[derive(Clone, Copy)]
pub enum Grain {
    Hour,
    Day,
}

/// Takes the lock on the cluster's rates, and returns the time at which it got it.
///
/// Take it before the transaction writes anything that refers to the cluster, because the cluster's removal holds it.
pub async fn lock(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<f64> {
    sqlx::query_scalar!(
        r#"SELECT micros(clock_timestamp())::float8 / 1000000 AS "now!" FROM pg_advisory_xact_lock($1, $2)"#,
        RATE_LOCKS,
        cluster_id
    )
    .fetch_one(executor)
    .await
}

/// Whether the cluster has been away for so long that its rates have stopped counting.
pub async fn has_lapsed(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (
               SELECT FROM clusters WHERE id = $1 AND saving_horizon(last_contact) < micros(now())::float8 / 1000000
           ) AS "has_lapsed!""#,
        cluster_id
    )
    .fetch_one(executor)
    .await
}

/// The offset keeps this a look-up of each key.
pub async fn rates_of_workloads(
    executor: impl PgExecutor<'_>,
    cluster: &str,
    keys: &[WorkloadKey],
) -> sqlx::Result<Vec<RateRow>> {
    sqlx::query_as!(
        RateRow,
        r#"SELECT r.account_id AS "account_id!", r.cpu AS "cpu!", r.memory AS "memory!"
           FROM unnest($2::text[], $3::text[]) AS t (namespace, workload), LATERAL (
               SELECT account_id, cpu, memory FROM saving_accounts a JOIN saving_rates ON account_id = a.id
               WHERE (a.cluster, a.namespace, a.workload) = ($1, t.namespace, t.workload) AND a.workload <> '' OFFSET 0
           ) r"#,
        cluster,
        column(keys, |key| &key.namespace) as _,
        column(keys, |key| &key.name) as _,
    )
    .fetch_all(executor)
    .await
}

/// Stores what these accounts, or all of the cluster's, have saved up to `now`. Their rates then count from `now`.
pub async fn settle(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    account_ids: Option<&[Uuid]>,
    now: f64,
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH settled AS (
             SELECT r.*, least($3::float8, saving_horizon(c.last_contact)) AS until
             FROM saving_rates r JOIN clusters c ON c.id = r.cluster_id
             WHERE r.account_id = ANY(coalesce($2::uuid[], ARRAY(SELECT account_id FROM saving_rates WHERE cluster_id = $1)))
         ), restarted AS (
             UPDATE saving_rates r SET since = greatest(r.since, $3) FROM settled s WHERE r.account_id = s.account_id
         )
         INSERT INTO saving_spans
         SELECT account_id, since, until, cpu, memory, storage, saving_grain(until - since) FROM settled
         WHERE until > since AND (cpu <> 0 OR memory <> 0 OR storage <> 0)",
        cluster_id,
        account_ids,
        now,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// No account may be given twice.
pub async fn open_accounts(executor: impl PgExecutor<'_>, accounts: &[&Account]) -> sqlx::Result<()> {
    let rows: Vec<_> = accounts.iter().map(|account| AccountRow { id: account.id(), account }).collect();
    sqlx::query!(
        "INSERT INTO saving_accounts AS a (id, cluster, namespace, workload, line, policy, labels)
         SELECT id, cluster, namespace, workload, line, policy, labels
         FROM jsonb_populate_recordset(NULL::saving_accounts, $1)
         ON CONFLICT (id) DO UPDATE SET opened_at = now() WHERE a.opened_at < now() - interval '1 day'",
        Json(&rows) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Gives some accounts these rates from `now` on, and ends the rates of others.
pub async fn set_rates(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    rates: &[&RateRow],
    ended: &[Uuid],
    now: f64,
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH ended AS (DELETE FROM saving_rates WHERE account_id = ANY($6))
         INSERT INTO saving_rates SELECT id, $1::integer, $2::float8, cpu, memory, 0
         FROM unnest($3::uuid[], $4::float8[], $5::float8[]) AS t (id, cpu, memory)
         ON CONFLICT (account_id) DO UPDATE SET cpu = excluded.cpu, memory = excluded.memory",
        cluster_id,
        now,
        &column(rates, |rate| rate.account_id),
        &column(rates, |rate| rate.cpu),
        &column(rates, |rate| rate.memory),
        ended,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// A change to an account's freed storage.
pub struct StorageChange {
    pub account_id: Uuid,
    /// It is negative if storage is in use again.
    pub bytes: f64,
    /// The hub may hear of the change much later. `None` means now.
    pub since: Option<f64>,
}

pub async fn add_storage(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    change: &StorageChange,
    now: f64,
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH change AS (
             SELECT $1::uuid AS account_id, $2::float8 AS bytes, $3::float8 AS since, $4::float8 AS until
         ), past AS (
             INSERT INTO saving_spans SELECT account_id, since, until, 0, 0, bytes, saving_grain(until - since)
             FROM change WHERE since < until
         )
         INSERT INTO saving_rates AS r SELECT account_id, $5::integer, until, 0, 0, greatest(bytes, 0) FROM change
         ON CONFLICT (account_id) DO UPDATE SET storage = greatest(r.storage + $2, 0)",
        change.account_id,
        change.bytes,
        change.since,
        now,
        cluster_id,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// A harm that is reported again changes nothing.
pub async fn add_harms(executor: impl PgExecutor<'_>, harms: &[HarmRow]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO saving_harms SELECT * FROM jsonb_populate_recordset(NULL::saving_harms, $1) ON CONFLICT DO NOTHING",
        Json(harms) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Merges the spans that are shorter than `grain` and older than `age` into one for each account and unit of time.
///
/// Such a span reaches into two units at most, and is cut at their border. So each whole unit keeps its exact sum.
pub async fn roll_up(executor: impl PgExecutor<'_>, grain: Grain, age: Duration) -> sqlx::Result<()> {
    let (finer_grain, seconds): (i32, i32) = match grain {
        Grain::Hour => (0, 3600),
        Grain::Day => (3600, 86_400),
    };
    sqlx::query!(
        "WITH cutoff AS (
             SELECT floor(micros(now() - $3::interval)::float8 / 1000000 / $2::integer) * $2 AS at
         ), taken AS (
             DELETE FROM saving_spans WHERE grain = $1 AND since < (SELECT at FROM cutoff)
             RETURNING *, floor(since / $2) * $2 AS first_unit
         ), pieces AS (
             SELECT account_id, unit, cpu, memory, storage, greatest(since, unit) AS since, least(until, unit + $2) AS until
             FROM taken CROSS JOIN LATERAL (VALUES (first_unit), (first_unit + $2)) AS units (unit) WHERE until > unit
         )
         INSERT INTO saving_spans
         SELECT account_id, min(since), max(until),
                sum(cpu * (until - since)) / (max(until) - min(since)),
                sum(memory * (until - since)) / (max(until) - min(since)),
                sum(storage * (until - since)) / (max(until) - min(since)),
                CASE WHEN unit < (SELECT at FROM cutoff) THEN $2 ELSE $1 END
         FROM pieces GROUP BY account_id, unit",
        finer_grain,
        seconds,
        age as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Merges the spans of days that ended more than `age` ago into one for each account and calendar month in UTC.
///
/// They are cut at the months' borders, so each whole month keeps its exact sum. A month's span grows as its days come
/// of age, so no pass has a whole month to merge.
pub async fn roll_up_months(executor: impl PgExecutor<'_>, age: Duration) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH cutoff AS (
             SELECT micros(now() - $1::interval)::float8 / 1000000 AS at
         ), taken AS (
             DELETE FROM saving_spans
             WHERE grain = 86400 AND since < (SELECT at FROM cutoff) AND until <= (SELECT at FROM cutoff) RETURNING *
         ), pieces AS (
             SELECT account_id, starts, ends, cpu, memory, storage, greatest(since, starts) AS since, least(until, ends) AS until
             FROM taken
             CROSS JOIN LATERAL generate_series(
                 date_trunc('month', to_timestamp(since) AT TIME ZONE 'UTC'), to_timestamp(until) AT TIME ZONE 'UTC', interval '1 month'
             ) AS months (first_day)
             CROSS JOIN LATERAL (
                 SELECT date_part('epoch', first_day) AS starts, date_part('epoch', first_day + interval '1 month') AS ends
             ) borders
             WHERE least(until, ends) > greatest(since, starts)
         ), merged_before AS (
             DELETE FROM saving_spans s USING (SELECT DISTINCT account_id, starts, ends FROM pieces) p
             WHERE s.account_id = p.account_id AND s.grain = $2::integer
               AND s.since >= p.starts AND s.until > p.starts AND s.until <= p.ends
             RETURNING s.account_id, p.starts, p.ends, s.cpu, s.memory, s.storage, s.since, s.until
         )
         INSERT INTO saving_spans
         SELECT account_id, min(since), max(until),
                sum(cpu * (until - since)) / (max(until) - min(since)),
                sum(memory * (until - since)) / (max(until) - min(since)),
                sum(storage * (until - since)) / (max(until) - min(since)),
                $2::integer
         FROM (SELECT * FROM pieces UNION ALL SELECT * FROM merged_before) t GROUP BY account_id, starts",
        age as _,
        MONTH_GRAIN,
    )
    .execute(executor)
    .await?;
    Ok(())
}
