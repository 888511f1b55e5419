//! The upkeep that lets a large fleet's listings be read quickly. No listing's result depends on it.

#[cfg(test)]
mod tests;

use super::{Prices, Service, findings, recommendations};
use crate::db;

impl Service {
    /// Merges the changes that wait into the sums, unless another replica is doing so.
    pub async fn renew_sums(&self) -> sqlx::Result<()> {
        if !db::sums::has_changes(&self.pool).await? {
            return Ok(());
        }
        let mut tx = self.pool.begin_upkeep().await?;
        if db::sums::try_lock(&mut *tx).await? {
            db::sums::merge_changes(&mut *tx).await?;
        }
        tx.commit().await
    }

    /// Indexes the recommendations and the findings in the order that these prices give them.
    pub async fn index_listings(&self, prices: Option<&Prices>) -> sqlx::Result<()> {
        recommendations::rank_index(prices).ensure(&self.pool).await?;
        findings::rank_index(prices).ensure(&self.pool).await
    }
}
