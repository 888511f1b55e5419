//! The OOM kills that the hub has yet to store.
//!
//! The watch of pods notes each kill as it delivers it, with the container's size then. The kill's workload may take a
//! lookup, so it is found afterwards, when the pod may have gone.

use std::collections::{BTreeSet, VecDeque};

use shipshape_core::{
    object::ObjectKey,
    pods::{self, Node, Pod, Role},
    rightsizing::savings::memory_lowered_by,
};
use shipshape_crds::pod_resources::ResourceName;
use shipshape_proto::v1::OomKill;

use crate::cluster::{Objects, Owners};

/// Beyond this many in a queue, the oldest kills are dropped. The hub will hear anyway of a container that keeps being killed.
const MOST_QUEUED: usize = 2000;

#[derive(Default)]
pub struct Kills {
    unattributed: VecDeque<Sighting>,
    unacknowledged: VecDeque<OomKill>,
}

/// A kill as its pod has shown it.
struct Sighting {
    /// Its workload is empty, and its limit has yet to be compared with the node's memory.
    kill: OomKill,
    /// The pod's [`Pod::workload`].
    owner: String,
    node: ObjectKey,
}

impl Kills {
    /// Notes the kills that `pod` shows and its `earlier` state did not.
    pub fn note(&mut self, key: &ObjectKey, earlier: Option<&Pod>, pod: &Pod) {
        let earlier = earlier.filter(|earlier| earlier.uid == pod.uid);
        for container in pod.containers.iter().filter(|container| container.role != Role::Init) {
            for kill in &container.oom_kills {
                if earlier.is_some_and(|earlier| shows(earlier, &container.name, kill)) {
                    continue;
                }
                // A request that an earlier kill has raised says nothing of need, and would compound.
                let original = pod.original_of(container);
                let kill = OomKill {
                    namespace: key.namespace.to_string(),
                    workload: String::new(),
                    container: container.name.clone(),
                    id: format!("{} {} {}", pod.uid, kill.at.as_second(), kill.container_id),
                    unix_seconds: kill.at.as_second(),
                    request_bytes: original.and_then(|size| size.requests.amount(ResourceName::Memory)),
                    limit_bytes: kill.limit_bytes,
                    lowered_by: memory_lowered_by(pod, container).map(String::from),
                };
                let node = ObjectKey { namespace: "".into(), name: pod.node.as_str().into() };
                enqueue(&mut self.unattributed, Sighting { kill, owner: pod.workload.clone(), node });
            }
        }
    }

    /// The owners that must be looked up before every kill has its workload.
    pub fn unknown_owners(&self, owners: &Owners) -> Vec<ObjectKey> {
        let mut unknown = BTreeSet::new();
        for Sighting { kill, owner, .. } in &self.unattributed {
            if owners.workload_above(&kill.namespace, owner).is_none() {
                unknown.insert(ObjectKey { namespace: kill.namespace.as_str().into(), name: owner.as_str().into() });
            }
        }
        unknown.into_iter().collect()
    }

    /// Makes each kill whose workload is known ready for the hub.
    pub fn attribute(&mut self, nodes: &Objects<Node>, owners: &Owners) {
        for sighting in std::mem::take(&mut self.unattributed) {
            let Some(workload) = owners.workload_above(&sighting.kill.namespace, &sighting.owner) else {
                self.unattributed.push_back(sighting);
                continue;
            };
            let limit_bytes = sighting.kill.limit_bytes.filter(|limit| could_reach(*limit, nodes.get(&sighting.node)));
            enqueue(&mut self.unacknowledged, OomKill { workload, limit_bytes, ..sighting.kill });
        }
    }

    pub fn unacknowledged(&self) -> Vec<OomKill> {
        self.unacknowledged.iter().cloned().collect()
    }

    pub fn acknowledge(&mut self, stored: &[OomKill]) {
        self.unacknowledged.retain(|kill| !stored.contains(kill));
    }
}

fn enqueue<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MOST_QUEUED {
        queue.pop_front();
    }
    queue.push_back(item);
}

/// A kill's limit is left out of the comparison, because it is read from the container's present size.
fn shows(pod: &Pod, container_name: &str, kill: &pods::OomKill) -> bool {
    let containers = pod.containers.iter().filter(|container| container.name == container_name);
    let mut shown = containers.flat_map(|container| &container.oom_kills);
    shown.any(|shown| shown.at == kill.at && shown.container_id == kill.container_id)
}

/// A pod cannot have reached a limit that is beyond its node's memory, which is kept in thousandths of a byte.
fn could_reach(limit_bytes: u64, node: Option<&Node>) -> bool {
    limit_bytes > 0 && node.is_none_or(|node| limit_bytes < node.allocatable.memory / 1000)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shipshape_core::object::Object;

    use super::*;
    use crate::cluster::testing::ScriptedServer;

    fn key() -> ObjectKey {
        ObjectKey { namespace: "shop".into(), name: "web-0".into() }
    }

    /// A pod of `owner_kind/web` whose last run was OOM-killed.
    fn killed_pod(owner_kind: &str, run: &str, limit: u64) -> Pod {
        let ended = json!({"reason": "OOMKilled", "containerID": run, "finishedAt": "2026-01-01T00:00:00Z"});
        Pod::of(&Object(json!({
            "metadata": {"uid": "u", "ownerReferences": [{"kind": owner_kind, "name": "web", "controller": true}]},
            "spec": {"containers": [{"name": "app", "resources": {"limits": {"memory": limit.to_string()}}}]},
            "status": {"containerStatuses": [{"name": "app", "lastState": {"terminated": ended}}]},
        })))
    }

    #[test]
    fn each_kill_counts_once_with_the_limit_that_it_first_showed() {
        let states = [("first", 100), ("first", 200), ("second", 200)];
        let mut kills = Kills::default();
        let mut earlier = None;
        for (run, limit) in states {
            let pod = killed_pod("StatefulSet", run, limit);
            kills.note(&key(), earlier.as_ref(), &pod);
            earlier = Some(pod);
        }
        kills.attribute(&Objects::default(), &Owners::default());
        let limits: Vec<_> = kills.unacknowledged().iter().map(|kill| kill.limit_bytes).collect();
        assert_eq!(limits, [Some(100), Some(200)]);
    }

    #[tokio::test]
    async fn a_kill_waits_for_its_workload_and_falls_back_on_an_owner_that_has_gone() {
        let cron_job = json!({"kind": "CronJob", "name": "nightly", "controller": true});
        let job = json!({"metadata": {"ownerReferences": [cron_job]}});
        for (job, workload) in [(Some(job), "CronJob/nightly"), (None, "Job/web")] {
            let (mut server, api) = ScriptedServer::start();
            let owners = Owners::default();
            let mut kills = Kills::default();
            kills.note(&key(), None, &killed_pod("Job", "only", 100));
            kills.attribute(&Objects::default(), &owners);
            assert!(kills.unacknowledged().is_empty());

            let answer = async {
                let call = server.next_call().await;
                match &job {
                    Some(job) => call.answer(job),
                    None => call.fail(404, "not found"),
                }
            };
            tokio::join!(owners.look_up_all(&api, kills.unknown_owners(&owners)), answer);
            kills.attribute(&Objects::default(), &owners);
            assert_eq!(kills.unacknowledged()[0].workload, workload);
        }
    }
}
