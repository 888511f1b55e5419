//! Keeps the Oversized and Undersized findings in step with the advice.

use shipshape_core::sizing_findings::{self, SizeFinding};

use crate::{
    db::{
        self, PgConnection,
        findings::{Details, NewFinding},
    },
    service::advice::{AdvisedContainer, amounts_message},
};

pub(in crate::service) fn of_size(advised: &AdvisedContainer<'_>) -> Vec<NewFinding> {
    let AdvisedContainer { workload, container, series, .. } = advised;
    let key = &workload.key;
    let (kind, name) = key.name.split_once('/').unwrap_or(("", &key.name));
    let row = |finding: SizeFinding| NewFinding {
        namespace: key.namespace.clone(),
        kind: kind.into(),
        name: name.into(),
        container: series.row.container.clone(),
        finding_type: finding.finding_type.as_str(),
        check_name: String::new(),
        series_id: Some(series.row.id),
        data_bytes: 0,
        storage_bytes: 0,
        is_load_balancer: false,
        cpu_cores: finding.cpu_cores,
        memory_gib: finding.memory_gib,
        labels: db::labels(&workload.facts.labels),
        details: Details {
            reason: finding.reason,
            created_at: workload.facts.created.map(Into::into),
            current: Some(amounts_message(&finding.current)),
            recommended: Some(amounts_message(&finding.recommended)),
            replicas: container.replicas,
        },
    };
    let found = sizing_findings::find(&key.namespace, &key.name, advised.outlook(), &series.history());
    found.into_iter().map(row).collect()
}

/// Makes `findings` the only ones about the sizes of these series. Their recommendations must be stored already.
pub(in crate::service) async fn replace_sizes(
    tx: &mut PgConnection,
    cluster_id: i32,
    series_ids: &[i64],
    findings: &[NewFinding],
) -> sqlx::Result<()> {
    db::findings::clear_sizes(&mut *tx, series_ids, findings).await?;
    if findings.is_empty() {
        return Ok(());
    }
    db::findings::upsert(tx, cluster_id, findings).await
}
