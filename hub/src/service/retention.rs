//! Decides how long each kind of history is kept, and removes what is older.

#[cfg(test)]
mod tests;

use std::time::Duration;

use super::Service;
use crate::db::{self, retention::Expiring};

const DAY: Duration = Duration::from_secs(86_400);

/// How long each kind of history is kept, at the least.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Retention {
    /// The records of deletions and pod changes.
    pub history: Duration,
    /// The manifests of deleted objects.
    pub archive: Duration,
    pub audit: Duration,
    pub usage: Duration,
    /// What has been saved, and the harm beside it.
    pub savings: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { history: 90 * DAY, archive: 30 * DAY, audit: 400 * DAY, usage: 30 * DAY, savings: 400 * DAY }
    }
}

impl Service {
    /// Runs every step even if one fails, and returns the first error.
    pub async fn expire(&self, retention: Retention) -> sqlx::Result<()> {
        let steps = [
            (Expiring::Actions, retention.history),
            (Expiring::DeletionCounts, retention.history),
            (Expiring::Audit, retention.audit),
            (Expiring::AuditCounts, retention.audit),
            (Expiring::Manifests, retention.archive),
            (Expiring::SkippedEntries, retention.history),
            (Expiring::UnreadableEntries, retention.history),
            (Expiring::Handovers, retention.history),
            (Expiring::Series, retention.usage),
            (Expiring::OomKills, retention.usage),
            (Expiring::GoneWorkloads, DAY),
            (Expiring::PastRequests, retention.usage),
            (Expiring::ActionCounts, retention.history),
            (Expiring::SignIns, Duration::ZERO),
            (Expiring::UsageBlocks, retention.usage),
            (Expiring::UsageDetails, super::series::DETAIL_KEPT_FOR),
            (Expiring::Savings, retention.savings),
            (Expiring::ExactSavings, DAY),
            (Expiring::HourlySavings, 7 * DAY),
            (Expiring::DailySavings, 35 * DAY),
            (Expiring::FreedVolumes, retention.history),
            (Expiring::SavingAccounts, 2 * DAY),
        ];
        let mut result = Ok(());
        for (expiring, age) in steps {
            let step_result = self.expire_one(expiring, age).await;
            result = result.and(step_result);
        }
        result.and(self.trim_audit().await)
    }

    /// Each step has its own transaction, because changing a partition takes a lock that stops all writes.
    async fn expire_one(&self, expiring: Expiring, age: Duration) -> sqlx::Result<()> {
        let mut tx = self.pool.begin_upkeep().await?;
        if db::retention::try_lock(&mut *tx).await? {
            db::retention::expire(&mut *tx, expiring, age).await?;
        }
        tx.commit().await
    }
}
