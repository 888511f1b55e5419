//! Lists a collection in pages, and parses each item as it arrives. Memory holds one object at a time, whatever their sizes.

use std::time::{Duration, Instant};

use futures::AsyncBufReadExt;
use shipshape_core::object::{Object, ObjectKey, Resource};
use tokio::time::timeout;

use super::{
    Api, ApiError,
    api::{DEADLINE, JSON},
    client::Connection,
    list_parser::{ListParser, Page},
    paths::{escape, path, with_query},
};

/// An aggregated API may know only the second form.
const METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const METADATA_EVENTS: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

const MOST_IN_A_PAGE: usize = 200;
/// After large objects, pages shrink to about this. The API server holds a page whole, and allows a minute to read it.
const PAGE_BYTES: usize = 16 << 20;
/// The agent has one thread, and looking at an object may be slow.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// How much of each object is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    /// Only `metadata` is sure to be there.
    Metadata,
    Whole,
}

impl Detail {
    pub(super) fn accepted_list(self) -> &'static str {
        match self {
            Self::Metadata => METADATA,
            Self::Whole => JSON,
        }
    }

    pub(super) fn accepted_events(self) -> &'static str {
        match self {
            Self::Metadata => METADATA_EVENTS,
            Self::Whole => JSON,
        }
    }
}

/// Lets other tasks run now and then, in a loop that may never have to wait.
pub struct TimeSlice(Instant);

impl TimeSlice {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    pub fn is_over(&self) -> bool {
        self.0.elapsed() > TIME_SLICE
    }

    pub async fn yield_if_over(&mut self) {
        if self.is_over() {
            tokio::task::yield_now().await;
            *self = Self::begin();
        }
    }
}

impl Api {
    /// Calls `visit` with every object of a collection.
    pub async fn for_each(&self, collection: &str, visit: impl FnMut(&Object)) -> Result<(), ApiError> {
        self.list(collection, JSON, visit).await?;
        Ok(())
    }

    /// Like [`Self::for_each`], but only each object's `metadata` is sure to be there.
    pub async fn for_each_metadata(&self, collection: &str, visit: impl FnMut(&Object)) -> Result<(), ApiError> {
        self.list(collection, METADATA, visit).await?;
        Ok(())
    }

    /// Reads one object with only the right to list. Unlike a right to get every resource, that opens no subresource,
    /// such as a kubelet's API.
    pub async fn find(&self, kind: &Resource, key: &ObjectKey) -> Result<Option<Object>, ApiError> {
        let name = key.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let query = format!("fieldSelector={}", escape(&format!("metadata.name={name}")));
        let mut found = None;
        let keep_if_named = |object: &Object| {
            if object.name() == key.name {
                found = Some(object.clone());
            }
        };
        self.for_each(&with_query(&path(kind, &key.namespace, ""), &query), keep_if_named).await?;
        Ok(found)
    }

    /// Returns the list's resourceVersion.
    pub(super) async fn list(
        &self,
        collection: &str,
        accept: &str,
        mut visit: impl FnMut(&Object),
    ) -> Result<String, ApiError> {
        let mut query = format!("limit={MOST_IN_A_PAGE}");
        loop {
            let page = self.page(&with_query(collection, &query), accept, None, &mut visit).await?;
            let Some(token) = page.metadata.r#continue.filter(|token| !token.is_empty()) else {
                return Ok(page.metadata.resource_version);
            };
            let limit = (PAGE_BYTES / page.bytes_per_item.max(1)).clamp(1, MOST_IN_A_PAGE);
            query = format!("limit={limit}&continue={}", escape(&token));
        }
    }

    /// The resourceVersion that a collection has at this moment.
    pub(super) async fn latest_version(&self, collection: &str, connection: &Connection) -> Result<String, ApiError> {
        let page = self.page(&with_query(collection, "limit=1"), METADATA, Some(connection), &mut |_| {}).await?;
        Ok(page.metadata.resource_version)
    }

    async fn page(
        &self,
        path: &str,
        accept: &str,
        connection: Option<&Connection>,
        visit: &mut impl FnMut(&Object),
    ) -> Result<Page, ApiError> {
        let opening = timeout(DEADLINE, self.open(path, accept, connection));
        let mut body = opening.await.map_err(|_| ApiError::timed_out(DEADLINE))??;
        let mut parser = ListParser::default();
        let mut time_slice = TimeSlice::begin();
        loop {
            let chunk = timeout(DEADLINE, body.fill_buf()).await.map_err(|_| ApiError::timed_out(DEADLINE))??;
            if chunk.is_empty() {
                return parser.finish().map_err(ApiError::not_json);
            }
            let progress = parser.feed(chunk).map_err(ApiError::not_json)?;
            body.consume_unpin(progress.bytes_used);
            if let Some(item) = progress.item {
                visit(&item);
            }
            time_slice.yield_if_over().await;
        }
    }
}
