//! Connections and transactions that stand in for sqlx's own, and run every query under the watchdog.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream, stream::BoxStream};
use sqlx::{
    Describe, Either, Execute, Executor, Postgres, SqlStr,
    pool::PoolConnection,
    postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo},
};
use tokio::time::Instant;

use super::{Checkout, Pool, QUERY_DEADLINE, within};
use crate::db::DatabaseFault;

/// One item of a statement's answer: a row, or the count that ends the statement.
type Step = Either<PgQueryResult, PgRow>;

/// A connection from the pool. It gives no access to sqlx's connection, so no query can go without a deadline.
#[derive(Debug)]
pub struct PgConnection {
    inner: Inner,
    checkout: Checkout,
    deadline: Duration,
}

#[derive(Debug)]
enum Inner {
    Autocommit(PoolConnection<Postgres>),
    Transaction(sqlx::PgTransaction<'static>),
}

/// A transaction, which is rolled back if it is dropped.
#[derive(Debug)]
pub struct PgTransaction(PgConnection);

impl Inner {
    fn connection(&mut self) -> &mut sqlx::PgConnection {
        match self {
            Self::Autocommit(connection) => connection,
            Self::Transaction(transaction) => transaction,
        }
    }
}

impl Checkout {
    /// Waits for the next answer to a statement that was sent at `sent`. A failure that is likely to affect the other
    /// connections too has them all replaced.
    async fn answer<T>(
        &self,
        sent: Instant,
        deadline: Duration,
        work: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        let result = tokio::select! {
            biased;
            result = within(deadline, work) => result,
            lost = self.pool.shared.watchdog.statement_lost(sent) => Err(lost),
        };
        if let Err(error) = &result
            && DatabaseFault::of(error).spoils_connections()
        {
            self.pool.retire(self.generation);
        }
        result
    }
}

impl PgConnection {
    pub(super) fn new(connection: PoolConnection<Postgres>, checkout: Checkout) -> Self {
        Self { inner: Inner::Autocommit(connection), checkout, deadline: QUERY_DEADLINE }
    }

    async fn all_steps<'q>(&mut self, query: impl 'q + Execute<'q, Postgres>) -> sqlx::Result<Vec<Step>> {
        let sent = Instant::now();
        let mut answers = self.inner.connection().fetch_many(query);
        let mut steps = vec![];
        while let Some(step) = self.checkout.answer(sent, self.deadline, answers.try_next()).await? {
            steps.push(step);
        }
        Ok(steps)
    }
}

impl PgTransaction {
    pub(super) async fn begin(
        connection: PoolConnection<Postgres>,
        checkout: Checkout,
        deadline: Duration,
    ) -> sqlx::Result<Self> {
        let transaction = checkout.answer(Instant::now(), deadline, sqlx::Transaction::begin(connection, None)).await?;
        Ok(Self(PgConnection { inner: Inner::Transaction(transaction), checkout, deadline }))
    }

    pub async fn commit(self) -> sqlx::Result<()> {
        let PgConnection { inner, checkout, deadline } = self.0;
        match inner {
            Inner::Transaction(transaction) => {
                checkout.answer(Instant::now(), deadline, transaction.commit().boxed()).await
            }
            Inner::Autocommit(_) => Ok(()),
        }
    }

    pub async fn rollback(self) -> sqlx::Result<()> {
        let PgConnection { inner, checkout, deadline } = self.0;
        match inner {
            Inner::Transaction(transaction) => {
                checkout.answer(Instant::now(), deadline, transaction.rollback().boxed()).await
            }
            Inner::Autocommit(_) => Ok(()),
        }
    }
}

impl Deref for PgTransaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for PgTransaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

fn into_stream(steps: BoxFuture<'_, sqlx::Result<Vec<Step>>>) -> BoxStream<'_, sqlx::Result<Step>> {
    stream::once(steps).map_ok(|steps| stream::iter(steps).map(Ok)).try_flatten().boxed()
}

impl<'c> Executor<'c> for &'c mut PgConnection {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        into_stream(self.all_steps(query).boxed())
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        self.checkout.answer(Instant::now(), self.deadline, self.inner.connection().fetch_optional(query)).boxed()
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [PgTypeInfo]) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'c: 'e,
    {
        let work = self.inner.connection().prepare_with(sql, parameters);
        self.checkout.answer(Instant::now(), self.deadline, work).boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
    where
        'c: 'e,
    {
        self.checkout.answer(Instant::now(), self.deadline, self.inner.connection().describe(sql)).boxed()
    }
}

impl<'c> Executor<'c> for &'c Pool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        into_stream(async move { self.acquire().await?.all_steps(query).await }.boxed())
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        async move { self.acquire().await?.as_mut().fetch_optional(query).await }.boxed()
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [PgTypeInfo]) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'c: 'e,
    {
        async move { self.acquire().await?.as_mut().prepare_with(sql, parameters).await }.boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
    where
        'c: 'e,
    {
        async move { self.acquire().await?.as_mut().describe(sql).await }.boxed()
    }
}
