//! Lists and counts the deletions and pod changes on record.

mod probe;
#[cfg(test)]
mod tests;

use shipshape_core::permits::Lane;
use shipshape_proto::{Timestamp, v1};
use uuid::Uuid;

use super::{
    Page, Service,
    page::{HISTORY_FILTERS, parse_group_by},
};
use crate::{
    db::{
        self,
        records::{ActionRow, Content, DeletionCount, ResourceChange, Selection},
    },
    error::CallResult,
    refusal::Refusal,
};

impl Service {
    /// The first page also reports the gaps in the history, unless it is for a watch.
    pub async fn deletions(&self, page: &Page) -> CallResult<v1::ListDeletionsResponse> {
        check_deletion_filters(page)?;
        let selection = self.select_records(Lane::Deletions, page).await?;
        let rows = db::records::list(&self.pool, selection, page.history_window()?).await?;
        let (rows, next_page_token) = page.cut(rows, |row| (row.micros, row.id));
        let items = rows.into_iter().map(|row| deletion_message(row, page)).collect();
        let reports_gaps = page.is_first() && page.between.is_none();
        let gaps = if reports_gaps { self.gaps(page.clusters.as_deref()).await? } else { vec![] };
        Ok(v1::ListDeletionsResponse { items, next_page_token, gaps })
    }

    /// All that went with a deletion, as far as the page's caller may see it.
    pub(super) async fn contents(&self, id: Uuid, page: &Page) -> sqlx::Result<Vec<v1::Content>> {
        Ok(visible_contents(db::records::contents(&self.pool, id).await?, page))
    }

    pub async fn count_deletions(&self, page: &Page, group_by: &str) -> CallResult<v1::CountDeletionsResponse> {
        let group_by = parse_group_by(group_by)?;
        check_deletion_filters(page)?;
        let selection = self.select_records(Lane::Deletions, page).await?;
        let counts = db::records::count_deletions(&self.pool, selection, &group_by, page.size()).await?;
        Ok(v1::CountDeletionsResponse { items: counts.into_iter().map(group_message).collect() })
    }

    pub async fn changes(&self, page: &Page) -> CallResult<v1::ListChangesResponse> {
        page.only_by(HISTORY_FILTERS)?;
        let selection = self.select_records(Lane::PodChanges, page).await?;
        let rows = db::records::list(&self.pool, selection, page.history_window()?).await?;
        let (rows, next_page_token) = page.cut(rows, |row| (row.micros, row.id));
        Ok(v1::ListChangesResponse { items: rows.into_iter().map(change_message).collect(), next_page_token })
    }

    async fn select_records<'a>(&self, lane: Lane, page: &'a Page) -> sqlx::Result<Selection<'a>> {
        let rare_parts = match &page.search {
            // A watch reads only the newest records.
            Some(text) if page.between.is_none() => {
                probe::rare_parts(text, &db::records::sample_names(&self.pool).await?)
            }
            _ => None,
        };
        Ok(Selection { lane, filter: page.filter(), rare_parts })
    }
}

/// Deletions are the only history that records labels.
fn check_deletion_filters(page: &Page) -> Result<(), Refusal> {
    page.only_by(&[HISTORY_FILTERS, &["label"]].concat())
}

fn deletion_message(row: ActionRow, page: &Page) -> v1::Deletion {
    v1::Deletion {
        id: row.id.to_string(),
        cluster: row.cluster,
        policy: row.policy,
        policy_kind: row.policy_kind,
        policy_revision: row.policy_revision as u32,
        author: row.author,
        reason: row.reason,
        api_version: row.api_version,
        kind: row.kind,
        namespace: row.namespace,
        name: row.name,
        uid: row.uid,
        deleted_at: Some(Timestamp::from_micros(row.micros)),
        dry_run: row.dry_run,
        restorable: row.restorable,
        unconfirmed: !row.confirmed,
        trace_id: row.trace_id,
        apply_trace_id: row.apply_trace_id,
        labels: row.labels.unwrap_or_default().0,
        content_count: row.content_count.unwrap_or_default() as u32,
        contents: visible_contents(row.first_contents.unwrap_or_default().0, page),
        restored_at: row.restored_at.map(Timestamp::from_micros),
        restored_by: row.restored_by.unwrap_or_default(),
        partly_restored: row.partly_restored,
        unchecked_kinds: row.unchecked_kinds.unwrap_or_default() as u32,
    }
}

fn visible_contents(contents: Vec<Content>, page: &Page) -> Vec<v1::Content> {
    let is_visible =
        |content: &Content| page.namespaces.as_ref().is_none_or(|visible| visible.contains(&content.namespace));
    contents.into_iter().filter(is_visible).map(content_message).collect()
}

fn content_message(content: Content) -> v1::Content {
    let Content { api_version, kind, namespace, name, archived } = content;
    v1::Content { api_version, kind, namespace, name, archived }
}

fn group_message(count: DeletionCount) -> v1::DeletionsGroup {
    v1::DeletionsGroup { name: count.name, deletions: count.deletions as u32, dry_runs: count.dry_runs as u32 }
}

fn change_message(row: ActionRow) -> v1::Change {
    let changes = row.changes.unwrap_or_default().0;
    v1::Change {
        id: row.id.to_string(),
        cluster: row.cluster,
        policy: row.policy,
        policy_kind: row.policy_kind,
        policy_revision: row.policy_revision as u32,
        author: row.author,
        reason: row.reason,
        namespace: row.namespace,
        name: row.name,
        uid: row.uid,
        way: row.way,
        workload: row.workload.unwrap_or_default(),
        purpose: row.purpose.unwrap_or_default(),
        changed_at: Some(Timestamp::from_micros(row.micros)),
        changes: changes.into_iter().map(resource_change_message).collect(),
        unconfirmed: !row.confirmed,
        trace_id: row.trace_id,
        apply_trace_id: row.apply_trace_id,
    }
}

fn resource_change_message(change: ResourceChange) -> v1::ResourceChange {
    let ResourceChange { container, field, before, after } = change;
    v1::ResourceChange { container, field, before, after }
}
