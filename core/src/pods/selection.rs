//! Which pods a PodResourcePolicy governs.

use shipshape_crds::pod_resources::{Match, TargetPods, Workload, WorkloadKind};

use super::Pod;

pub fn selects(target: &TargetPods, name: &str, pod: &Pod) -> bool {
    let TargetPods { names, label_selector, workloads, .. } = target;
    let has_name = || names.iter().any(|wanted| wanted == name);
    let has_labels = || label_selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value.as_str()));
    let has_workload = || workloads.iter().any(|workload| belongs_to(pod, workload));
    // A criterion that the policy leaves out gives `None`.
    let results = [
        (!names.is_empty()).then(has_name),
        (!label_selector.is_empty()).then(has_labels),
        (!workloads.is_empty()).then(has_workload),
    ];
    let meets_some = results.contains(&Some(true));
    let fails_some = results.contains(&Some(false));
    let is_selected = match target.r#match {
        Match::Any => meets_some,
        Match::All => meets_some && !fails_some,
    };
    is_selected && pod.is_live()
}

fn belongs_to(pod: &Pod, workload: &Workload) -> bool {
    let kind = match workload.kind {
        WorkloadKind::Deployment => "Deployment",
        WorkloadKind::StatefulSet => "StatefulSet",
        WorkloadKind::DaemonSet => "DaemonSet",
    };
    pod.workload.split_once('/') == Some((kind, workload.name.as_str()))
}
