//! The revisions that have overrides, and the variants of them that clusters get.

use std::collections::HashMap;

use serde_json::Value;
use shipshape_crds::{
    PolicyKey,
    fleet_policy::{self, Stored},
    overrides::Override,
};
use sqlx::{PgExecutor, types::Json};
use uuid::Uuid;

use super::{columns::column, statuses::PolicyName, stored};

/// The documents of those revisions among `ids` that have overrides.
pub async fn overridden(executor: impl PgExecutor<'_>, ids: &[Uuid]) -> sqlx::Result<HashMap<Uuid, Stored>> {
    let rows = sqlx::query!(
        "SELECT id, document FROM revisions WHERE id = ANY($1) AND document ->> 'kind' = $2",
        ids,
        fleet_policy::KIND,
    )
    .fetch_all(executor)
    .await?;
    rows.into_iter().map(|row| Ok((row.id, stored(Stored::read(row.document))?))).collect()
}

pub struct Variant {
    pub id: Uuid,
    pub revision_id: Uuid,
    pub document: Value,
}

/// A variant never changes, so one that is already stored is left as it is.
pub async fn insert(executor: impl PgExecutor<'_>, variants: &[&Variant]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO variants (id, revision_id, document)
         SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::jsonb[]) ON CONFLICT DO NOTHING",
        &column(variants, |variant| variant.id),
        &column(variants, |variant| variant.revision_id),
        column(variants, |variant| &variant.document) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub struct RevisionOverrides {
    /// The policy's index in the list that was asked about.
    pub policy_index: i64,
    pub revision: i32,
    pub overrides: Json<Vec<Override>>,
}

/// The overrides of each policy's current revision and, if `with_earlier`, of any earlier one that some cluster still has.
pub async fn live_overrides(
    executor: impl PgExecutor<'_>,
    policies: &[PolicyName],
    with_earlier: bool,
) -> sqlx::Result<Vec<RevisionOverrides>> {
    sqlx::query_as!(
        RevisionOverrides,
        r#"SELECT position - 1 AS "policy_index!", r.number AS "revision!",
                  r.document #> '{spec,overrides}' AS "overrides!: Json<Vec<Override>>"
           FROM unnest($1::text[], $2::text[], $3::text[]) WITH ORDINALITY AS asked (kind, namespace, name, position)
           JOIN policies p USING (kind, namespace, name)
           CROSS JOIN LATERAL (
               SELECT p.revision_id AS id UNION SELECT revision_id FROM assignments WHERE $5 AND policy_id = p.id
           ) live JOIN revisions r ON r.id = live.id
           WHERE r.document ->> 'kind' = $4"#,
        column(policies, |policy| &policy.kind) as _,
        column(policies, |policy| &policy.namespace) as _,
        column(policies, |policy| &policy.name) as _,
        fleet_policy::KIND,
        with_earlier,
    )
    .fetch_all(executor)
    .await
}

/// One spec of a policy, and the clusters that should have it now.
pub struct AssignedSpec {
    pub spec: Value,
    pub clusters: Vec<String>,
}

pub async fn assigned_specs(executor: impl PgExecutor<'_>, key: &PolicyKey) -> sqlx::Result<Vec<AssignedSpec>> {
    sqlx::query_as!(
        AssignedSpec,
        r#"SELECT (SELECT document -> 'spec' FROM specs WHERE specs.id = a.spec_id) AS "spec!",
                  array_agg(c.name) AS "clusters!"
           FROM policies p JOIN assignments a ON a.policy_id = p.id JOIN clusters c ON c.id = a.cluster_id
           WHERE (p.kind, p.namespace, p.name) = ($1, $2, $3) GROUP BY a.spec_id"#,
        key.kind.as_str(),
        key.namespace,
        key.name,
    )
    .fetch_all(executor)
    .await
}

/// Returns `None` if the policy has no revision of this number.
pub async fn document(executor: impl PgExecutor<'_>, key: &PolicyKey, number: i32) -> sqlx::Result<Option<Value>> {
    sqlx::query_scalar!(
        "SELECT document FROM policies p JOIN revisions r ON r.policy_id = p.id
         WHERE (p.kind, p.namespace, p.name, r.number) = ($1, $2, $3, $4)",
        key.kind.as_str(),
        key.namespace,
        key.name,
        number,
    )
    .fetch_optional(executor)
    .await
}
