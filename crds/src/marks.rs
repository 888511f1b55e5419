//! The keys of the labels and annotations that mean something to Shipshape.

/// Every key starts with this prefix.
pub const PREFIX: &str = "shipshape.dev/";
/// Annotation on a hub policy or budget: the clusters that it selects.
pub const CLUSTERS: &str = "shipshape.dev/clusters";
/// Annotation on a hub policy: selectors separated by `;`, in the order of its rollout.
pub const WAVES: &str = "shipshape.dev/waves";
/// Annotation on a hub policy: how long each wave must stay healthy.
pub const SOAK: &str = "shipshape.dev/soak";
/// The annotations that say where and when a hub policy runs. A local policy may have none of them.
pub const FOR_THE_HUB: [&str; 3] = [CLUSTERS, WAVES, SOAK];
/// Annotation on a pod: which revision of which policy last resized it, the pod's state then, and its first size.
pub const RESIZED: &str = "shipshape.dev/resized";
/// Annotation on a pod: a size that was refused for it, and why. That size is not tried again.
pub const REFUSED: &str = "shipshape.dev/refused";
/// Annotation on a pod: the values that admission raised in a resize. They are not asked for again for a day.
pub const RAISED: &str = "shipshape.dev/raised";
/// Annotation on a pod whose size a policy has lowered: the size to go back to, and the pod's state at that time.
pub const LOWERED: &str = "shipshape.dev/lowered";
/// Annotation on a pod: its sizes before a RightsizingPolicy first changed them, and its last step down.
pub const ORIGINAL: &str = "shipshape.dev/original";
/// Annotation on a HorizontalPodAutoscaler: its metrics before a RightsizingPolicy changed its CPU targets, and the
/// pods' original CPU at that time.
pub const ORIGINAL_METRICS: &str = "shipshape.dev/original-metrics";
/// Annotation on a workload, its pod template or a namespace: with any value but `on`, no advice is applied.
pub const RIGHTSIZING: &str = "shipshape.dev/rightsizing";
/// Annotation on a recreated pod: the UID of the pod that it replaces.
pub const REPLACES: &str = "shipshape.dev/replaces";
/// Annotation on a recreated pod: its UID, and the creation time of the pod that was first replaced.
pub const FIRST_CREATED: &str = "shipshape.dev/first-created";
/// Annotation on an object in a dry run: admission must refuse the object. For a pod, the refusal has the size that the
/// pod would have been given.
pub const PROBE: &str = "shipshape.dev/probe";
/// Annotation on a local policy: who last changed its spec, as the webhook saw.
pub const AUTHOR: &str = "shipshape.dev/author";
/// Annotation on a local policy: whoever changes it has their rights checked, as if they had written the spec.
pub const RECHECK: &str = "shipshape.dev/recheck";
/// Annotation on the agent's Lease: the leader's journal id, and its last sequence number.
pub const JOURNAL: &str = "shipshape.dev/journal";
/// Annotation on the agent's Lease: the hub's generation that the leader has stored.
pub const GENERATION: &str = "shipshape.dev/generation";
/// Annotation on the agent's Lease: when a leader last found that nobody had renewed it for minutes.
pub const UNATTENDED_UNTIL: &str = "shipshape.dev/unattended-until";
/// Label or annotation on any object or namespace: do not delete.
pub const KEEP: &str = "shipshape.dev/keep";
/// Annotation on an object: its UID, then each finalizer that a policy has added to it.
pub const FINALIZERS_ADDED: &str = "shipshape.dev/finalizers-added";
/// Annotation on a restored object: the UID of the deleted object that it stands for. It is a label on an object
/// that has no room for more annotations.
pub const RESTORED_FROM: &str = "shipshape.dev/restored-from";
/// Annotation on a restored claim: the volume that it has been given back.
pub const REBOUND: &str = "shipshape.dev/rebound";
/// Scheduling gate on a restored pod that had finished.
pub const FINISHED_GATE: &str = "shipshape.dev/finished";
/// Label on a PersistentVolume that is kept for a time after its claim's deletion. No policy deletes it.
pub const RETAINED: &str = "shipshape.dev/retained";
/// Annotation on a retained volume: its own reclaim policy, its deadline, its claim's UID and the policy that deleted it.
pub const RETENTION: &str = "shipshape.dev/retention";
/// Label on the copy of a hub policy in a cluster. It grants nothing.
pub const MIRROR: &str = "shipshape.dev/mirror";
/// Annotation on a mirror: the hub's revision of the policy.
pub const REVISION: &str = "shipshape.dev/revision";
/// Annotation on a mirror: the labels and annotations that it has from the hub's document. The rest are others'.
pub const MIRRORED: &str = "shipshape.dev/mirrored";
/// Annotation on a webhook configuration: the expression that the agent has put in a `namespaceSelector`.
pub const SELECTED_NAMESPACES: &str = "shipshape.dev/selected-namespaces";
/// Label on the objects in which an agent keeps its own state.
pub const STATE: &str = "shipshape.dev/state";
/// Annotation on a RabbitmqCluster: with any value but `on`, no defaults are written into its spec.
pub const WRITE_BACK: &str = "shipshape.dev/write-back";
/// Annotation on a RabbitmqCluster: the values in its templates that were filled in, and that follow other fields.
pub const WRITTEN: &str = "shipshape.dev/written";
/// Label on a RabbitmqCluster's children: the RabbitmqCluster's name.
pub const RABBITMQ: &str = "shipshape.dev/rabbitmq";
/// Annotation on a RabbitmqCluster's child: what was last applied to it.
pub const APPLIED: &str = "shipshape.dev/applied";
