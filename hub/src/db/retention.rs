//! Removes old rows, one kind at a time.

use std::time::Duration;

use sqlx::PgExecutor;

use super::savings::ledger::{Grain, roll_up, roll_up_months};

/// The key of the advisory lock that lets only one replica remove old rows at a time.
const RETENTION_LOCK: i32 = 21_333;

/// Something that expires.
#[derive(Clone, Copy)]
pub enum Expiring {
    /// Whole days of deletions and pod changes. This also creates the partitions for the coming days.
    Actions,
    /// The daily counts of those deletions. Dropping a partition fires no trigger.
    DeletionCounts,
    /// Whole days of the audit log. This also creates the partitions for the coming days.
    Audit,
    /// The audit's refused calls, sign-ins and reads of manifests.
    AuditCounts,
    /// The manifests of deleted objects.
    Manifests,
    /// The gaps that skipped journal entries left.
    SkippedEntries,
    /// The gaps that unreadable journal entries left.
    UnreadableEntries,
    /// The gaps left by journals that never came back.
    Handovers,
    /// Series with no recent sample or OOM kill.
    Series,
    OomKills,
    GoneWorkloads,
    PastRequests,
    ActionCounts,
    SignIns,
    UsageBlocks,
    /// Each pod's share of past slots, by when it was last written.
    UsageDetails,
    /// The spans of savings, and the harms.
    Savings,
    /// The spans that are shorter than an hour, which are merged by the hour.
    ExactSavings,
    /// The spans that are shorter than a day, which are merged by the day.
    HourlySavings,
    /// The spans that are shorter than a month, which are merged by the month.
    DailySavings,
    FreedVolumes,
    /// The accounts that have nothing left in them. One that is opened again is never more than a day old.
    SavingAccounts,
}

/// Takes the retention lock if it is free, and returns whether it was.
///
/// It also limits how long the transaction waits for other locks. If it waited behind a backup, every query that came
/// after it would wait too. A step that times out is left to the next pass.
pub async fn try_lock(executor: impl PgExecutor<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT pg_try_advisory_xact_lock($1, 0) AS "is_locked!" FROM set_config('lock_timeout', '500ms', true)"#,
        RETENTION_LOCK
    )
    .fetch_one(executor)
    .await
}

/// Removes what is older than `age`.
pub async fn expire(executor: impl PgExecutor<'_>, expiring: Expiring, age: Duration) -> sqlx::Result<()> {
    // sqlx refuses an interval with nanoseconds.
    let age = Duration::from_secs(age.as_secs());
    let statement = match expiring {
        Expiring::Actions => sqlx::query!("SELECT keep_days('actions', $1)", age as _),
        Expiring::DeletionCounts => sqlx::query!(
            "WITH cutoff AS (
                 SELECT date_trunc('day', now() - $1::interval, 'UTC')
             ), cluster_changes AS (
                 DELETE FROM cluster_deletion_changes WHERE day < (TABLE cutoff)
             ), namespace_changes AS (
                 DELETE FROM namespace_deletion_changes WHERE day < (TABLE cutoff)
             ), cluster_sums AS (
                 DELETE FROM cluster_deletion_sums_by_day WHERE day < (TABLE cutoff)
             )
             DELETE FROM namespace_deletion_sums_by_day WHERE day < (TABLE cutoff)",
            age as _
        ),
        Expiring::Audit => sqlx::query!("SELECT keep_days('audit', $1)", age as _),
        Expiring::AuditCounts => {
            sqlx::query!("DELETE FROM audit_counts WHERE last_at < now() - $1::interval", age as _)
        }
        Expiring::Manifests => sqlx::query!(
            "UPDATE actions SET manifest = NULL WHERE manifest IS NOT NULL AND at < now() - $1::interval",
            age as _
        ),
        Expiring::SkippedEntries => sqlx::query!(
            "UPDATE journals SET skipped = 0, skipped_at = NULL WHERE skipped_at < now() - $1::interval",
            age as _
        ),
        Expiring::UnreadableEntries => sqlx::query!(
            "UPDATE journals SET unreadable = 0, unreadable_at = NULL WHERE unreadable_at < now() - $1::interval",
            age as _
        ),
        Expiring::Handovers => {
            sqlx::query!("UPDATE journals SET left_at = NULL WHERE left_at < now() - $1::interval", age as _)
        }
        Expiring::Series => sqlx::query!(
            "DELETE FROM series WHERE last_day <= micros(now() - $1::interval) / 86400000000
             AND greatest(last_sample, last_kill) < micros(now() - $1::interval) / 1000000",
            age as _
        ),
        Expiring::OomKills => {
            sqlx::query!("DELETE FROM oom_kills WHERE at < micros(now() - $1::interval) / 1000000", age as _)
        }
        // The row with a cluster's newest serial stays. Without it, the agent would think the database was restored.
        Expiring::GoneWorkloads => sqlx::query!(
            "DELETE FROM workloads w WHERE gone_at < now() - $1::interval
             AND serial < (SELECT max(serial) FROM workloads WHERE cluster_id = w.cluster_id)",
            age as _
        ),
        // The newest of the old rows stays, because it says what the requests were at the start of the history.
        Expiring::PastRequests => sqlx::query!(
            "DELETE FROM past_requests old USING past_requests newer
             WHERE newer.series_id = old.series_id AND newer.at > old.at
               AND newer.at < micros(now() - $1::interval) / 1000000",
            age as _
        ),
        Expiring::ActionCounts => sqlx::query!("DELETE FROM action_counts WHERE hour < now() - $1::interval", age as _),
        Expiring::SignIns => sqlx::query!("DELETE FROM sign_ins WHERE expires_at < now() - $1::interval", age as _),
        Expiring::UsageDetails => {
            sqlx::query!("DELETE FROM usage_details WHERE written_at < now() - $1::interval", age as _)
        }
        Expiring::UsageBlocks => {
            sqlx::query!("DELETE FROM usage_blocks WHERE day < micros(now() - $1::interval) / 86400000000", age as _)
        }
        Expiring::Savings => sqlx::query!(
            "WITH harms AS (DELETE FROM saving_harms WHERE at < micros(now() - $1::interval)::float8 / 1000000)
             DELETE FROM saving_spans WHERE until < micros(now() - $1::interval)::float8 / 1000000",
            age as _
        ),
        Expiring::ExactSavings => return roll_up(executor, Grain::Hour, age).await,
        Expiring::HourlySavings => return roll_up(executor, Grain::Day, age).await,
        Expiring::DailySavings => return roll_up_months(executor, age).await,
        Expiring::FreedVolumes => {
            sqlx::query!("DELETE FROM freed_volumes WHERE noted_at < now() - $1::interval", age as _)
        }
        Expiring::SavingAccounts => sqlx::query!(
            "DELETE FROM saving_accounts a WHERE opened_at < now() - $1::interval
             AND NOT EXISTS (SELECT FROM saving_rates WHERE account_id = a.id)
             AND NOT EXISTS (SELECT FROM saving_spans WHERE account_id = a.id)
             AND NOT EXISTS (SELECT FROM freed_volumes WHERE account_id = a.id)",
            age as _
        ),
    };
    statement.execute(executor).await?;
    Ok(())
}
