//! The upkeep that lets a large fleet's listings be read quickly. No listing's result depends on it.

#[cfg(test)]
mod tests;

use super::{Prices, Service, findings, recommendations};
use crate::db::{self, sums::Topic};

const MARKS_AT_ONCE: i64 = 1000;

impl Service {
    /// Sums the namespaces that have changed. It stops early if another replica is doing the same.
    pub async fn renew_sums(&self) -> sqlx::Result<()> {
        let arrears = db::sums::arrears(&self.pool).await?;
        let mut topics = arrears.marked_topics;
        if arrears.has_expired_advice || arrears.has_unmerged_counts {
            let mut tx = self.pool.begin().await?;
            if !db::sums::try_lock(&mut *tx).await? {
                return tx.rollback().await;
            }
            db::sums::mark_expired_advice(&mut *tx).await?;
            db::sums::merge_action_counts(&mut *tx).await?;
            tx.commit().await?;
        }
        if arrears.has_expired_advice && !topics.contains(&Topic::Advice) {
            topics.push(Topic::Advice);
        }
        for topic in topics {
            while self.renew_some_sums(topic).await? == MARKS_AT_ONCE {}
        }
        Ok(())
    }

    /// Returns how many marks it took.
    async fn renew_some_sums(&self, topic: Topic) -> sqlx::Result<i64> {
        let mut tx = self.pool.begin_upkeep().await?;
        let is_locked = db::sums::try_lock(&mut *tx).await?;
        let marks = if is_locked { db::sums::renew(&mut *tx, topic, MARKS_AT_ONCE).await? } else { 0 };
        tx.commit().await?;
        Ok(marks)
    }

    /// Indexes the recommendations and the findings in the order that these prices give them.
    pub async fn index_listings(&self, prices: Option<&Prices>) -> sqlx::Result<()> {
        recommendations::rank_index(prices).ensure(&self.pool).await?;
        findings::rank_index(prices).ensure(&self.pool).await
    }
}
