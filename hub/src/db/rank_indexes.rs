//! The indexes that have a listing in the order of its worth. That depends on the hub's prices, so no migration can
//! make them. A listing is the same without its index, and only slower.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgExecutor};

use super::{Pool, within};

/// The key of the advisory lock that lets only one replica build these indexes at a time.
const BUILD_LOCK: i32 = 21_351;
const BUILD_WITHIN: Duration = Duration::from_secs(3600);

pub struct RankIndex {
    pub table: &'static str,
    /// The expressions, exactly as the listing's query has them.
    pub columns: String,
}

struct Existing {
    name: String,
    /// A build that was interrupted leaves an index that is not valid.
    is_valid: bool,
}

/// An index can only serve an expression whose weights are constants, so they go into the text of a query.
pub(super) fn float_literal(weight: f64) -> String {
    format!("'{weight:e}'::float8")
}

impl RankIndex {
    fn prefix(&self) -> String {
        format!("{}_by_rank_", self.table)
    }

    fn name(&self) -> String {
        let digest = ring::digest::digest(&ring::digest::SHA256, self.columns.as_bytes());
        self.prefix() + &hex::encode(&digest.as_ref()[..8])
    }

    fn is(&self, existing: &Existing) -> bool {
        existing.is_valid && existing.name == self.name()
    }

    /// The table's rank indexes, for any prices.
    async fn existing(&self, executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<Existing>> {
        sqlx::query_as!(
            Existing,
            r#"SELECT quote_ident(relname) AS "name!", indisvalid AS "is_valid!"
               FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
               WHERE indrelid = $1::text::regclass AND starts_with(relname::text, $2)"#,
            self.table,
            self.prefix(),
        )
        .fetch_all(executor)
        .await
    }

    /// Makes this the table's only rank index, unless another replica is at it. The table can be written meanwhile.
    pub async fn ensure(&self, pool: &Pool) -> sqlx::Result<()> {
        if matches!(self.existing(pool).await?.as_slice(), [only] if self.is(only)) {
            return Ok(());
        }
        within(BUILD_WITHIN, self.replace_others(pool)).await
    }

    /// A concurrent build cannot be in a transaction, so the lock ends with a connection of its own.
    async fn replace_others(&self, pool: &Pool) -> sqlx::Result<()> {
        let mut connection = sqlx::PgConnection::connect_with(&pool.connect_options()).await?;
        let lock = sqlx::query_scalar!(r#"SELECT pg_try_advisory_lock($1, 0) AS "is_locked!""#, BUILD_LOCK);
        if lock.fetch_one(&mut connection).await? {
            let existing = self.existing(&mut connection).await?;
            let (wanted, others): (Vec<_>, Vec<_>) = existing.into_iter().partition(|index| self.is(index));
            for other in others {
                let statement = format!("DROP INDEX CONCURRENTLY {}", other.name);
                sqlx::query(AssertSqlSafe(statement)).execute(&mut connection).await?;
            }
            if wanted.is_empty() {
                let statement =
                    format!("CREATE INDEX CONCURRENTLY {} ON {} ({})", self.name(), self.table, self.columns);
                sqlx::query(AssertSqlSafe(statement)).execute(&mut connection).await?;
            }
            // The server may not yet have noticed the close when the next index asks for the lock.
            sqlx::query!("SELECT pg_advisory_unlock_all()").execute(&mut connection).await?;
        }
        connection.close().await
    }
}
