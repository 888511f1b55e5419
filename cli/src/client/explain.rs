//! `shipshape explain`: prints each policy's decision about one object, and the workings of a workload's advice.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use shipshape_proto::v1::{
    ExplainRequest, ExplainResponse, Explanation, ListRecommendationsRequest, Query, Recommendation, Workings,
};
use shipshape_render::{advice as words, overrides};

use super::{arguments::ObjectName, hub::Hub};
use crate::output::{self, Format, Output, printable};

#[derive(Args)]
pub struct Flags {
    /// As kubectl names it, such as configmap/settings or deploy/web
    #[arg(value_name = "KIND/NAME", value_parser = ObjectName::parse)]
    object: ObjectName,
    /// The cluster that it is in
    #[arg(long, value_name = "NAME")]
    cluster: String,
    /// The object's namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
    #[command(flatten)]
    output: Output,
}

impl Flags {
    pub async fn run(self, mut hub: Hub) -> Result<()> {
        let request = ExplainRequest {
            cluster: self.cluster.clone(),
            kind: self.object.kind,
            namespace: self.namespace.clone(),
            name: self.object.name,
            advice_only: false,
        };
        let ExplainResponse { items, unanswered } = hub.explain(request).await?.into_inner();
        if !unanswered.is_empty() {
            eprintln!("warning: only the hub's advice is shown; {}: {}", self.cluster, printable(&unanswered));
        } else if items.is_empty() {
            eprintln!("No policy in this cluster looks at that kind, so it is left alone.");
        }
        if self.output.format != Format::Table {
            return output::print_data(&items, self.output.format);
        }

        let (advice, decisions): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| item.advice.is_some());
        let mut sections = vec![];
        if !decisions.is_empty() {
            sections.push(output::table(&decisions));
        }
        if let Some(first) = advice.first().and_then(|item| item.advice.as_ref()) {
            let (kind, name) = first.workload.split_once('/').unwrap_or_default();
            let query = Query {
                cluster: self.cluster,
                namespace: self.namespace,
                kind: kind.into(),
                name: name.into(),
                ..Query::default()
            };
            let request = ListRecommendationsRequest { query: Some(query), skip_usage: true };
            let listed = hub.list_recommendations(request).await?;
            sections.extend(advice_section(advice, &listed.into_inner().items));
        }
        output::write(sections.join("\n"))
    }
}

/// A heading, the table of workings, the same in sentences, and what bears on each container. Returns `None` if there is
/// no advice.
fn advice_section(explanations: Vec<Explanation>, containers: &[Recommendation]) -> Option<String> {
    let mut rows = vec![];
    let mut reasons = BTreeSet::new();
    for explanation in explanations {
        if !explanation.overrides.is_empty() {
            let overrides = overrides::describe_all(&explanation.overrides);
            reasons.insert(format!("{} is overridden here by {overrides}", explanation.policy));
        }
        if let Some(workings) = explanation.advice {
            reasons.insert(format!("{}: {}", workings.container, explanation.reason));
            rows.push(workings);
        }
    }
    let first = rows.first()?;
    let heading = printable(&format!("Advice for {}, in the profile {}:", first.workload, first.profile));
    let lines = rows.iter().map(derivation).chain(reasons).chain(containers.iter().flat_map(remarks));
    let lines: String = lines.map(|line| printable(&line) + "\n").collect();
    Some(format!("{heading}\n{}{lines}", output::table(&rows)))
}

fn derivation(workings: &Workings) -> String {
    format!("{} {}: {}", workings.container, workings.resource, words::derivation(workings))
}

/// Says what keeps a container's advice from being applied, and why its patch has other figures.
fn remarks(advice: &Recommendation) -> Vec<String> {
    let mut remarks = Vec::from_iter(words::standing(&advice.standing).map(String::from));
    remarks.extend_from_slice(&advice.patch_notes);
    for change in &advice.autoscaler_changes {
        remarks.push(format!(
            "its patch also changes the CPU target of HorizontalPodAutoscaler {} from {}% to an averageValue of {}",
            change.name, change.average_utilization, change.average_value
        ));
    }
    remarks.iter().map(|remark| format!("{}: {remark}", advice.container)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_advice_is_marked_and_its_patch_is_explained() {
        let workings = Workings { container: "app".into(), resource: "cpu".into(), ..Workings::default() };
        let explanation = Explanation { advice: Some(workings), ..Explanation::default() };
        let advice = Recommendation {
            container: "app".into(),
            standing: "Stale".into(),
            patch_notes: vec!["cpu: the patch does not lower it".into()],
            ..Recommendation::default()
        };
        let section = advice_section(vec![explanation], &[advice]).unwrap();
        assert!(section.contains("\napp: The samples have stopped"), "{section}");
        assert!(section.ends_with("\napp: cpu: the patch does not lower it\n"), "{section}");
    }
}
