//! The labels that FleetClusters name. They are kept apart from the clusters, so that a cluster which is registered
//! later has them from its first moment, and never runs the policies of another environment.

use shipshape_crds::{fleet::FleetCluster, selector::Labels};
use shipshape_proto::v1::{Applied, PolicyKey};

use super::{Service, Subject, clusters::describe_labels, ownership::owned_by, placement::FleetChange};
use crate::{
    access::{Caller, Role},
    db::{self, PgConnection},
    error::CallResult,
};

/// What the hub has under one cluster's name.
struct Stored {
    /// This is `None` if the cluster is not registered.
    actual: Option<Labels>,
    declared: Option<Labels>,
}

impl Stored {
    async fn read(connection: &mut PgConnection, name: &str) -> sqlx::Result<Self> {
        let actual = db::clusters::labels(&mut *connection, name).await?;
        let declared = db::clusters::declared_labels(connection, name).await?;
        Ok(Self { actual, declared })
    }

    /// The cluster's labels once `declaration` has replaced the last one.
    fn after(&self, declaration: &Labels) -> Labels {
        let mut labels = self.actual.clone().unwrap_or_default();
        if let Some(declared) = &self.declared {
            labels.retain(|key, _| !declared.contains_key(key));
        }
        labels.extend(declaration.clone());
        labels
    }

    fn check_access(&self, name: &str, caller: &Caller) -> CallResult<()> {
        caller.check_namespace("")?;
        if let Some(labels) = self.actual.as_ref().or(self.declared.as_ref()) {
            caller.check_labels(name, labels)?;
        }
        Ok(())
    }
}

/// A cluster's labels before and after a FleetCluster's change.
pub struct Relabelling {
    /// This is `None` if the hub has never heard of the cluster.
    pub before: Option<Labels>,
    pub after: Labels,
}

impl Relabelling {
    pub async fn read(connection: &mut PgConnection, name: &str, declaration: &Labels) -> sqlx::Result<Self> {
        let stored = Stored::read(connection, name).await?;
        Ok(Self { after: stored.after(declaration), before: stored.actual.or(stored.declared) })
    }
}

impl Service {
    /// The labels that a cluster would have once this FleetCluster was applied. `None` if it is not registered.
    pub async fn labels_after(&self, cluster: &FleetCluster) -> CallResult<Option<Labels>> {
        let stored = Stored::read(&mut *self.pool.acquire().await?, &cluster.name).await?;
        Ok(stored.actual.is_some().then(|| stored.after(&cluster.labels)))
    }
}

impl FleetChange {
    /// The labels of a cluster that is about to be registered with `given`. Its FleetCluster has the last word.
    pub async fn with_declared_labels(&mut self, name: &str, given: &Labels) -> sqlx::Result<Labels> {
        let mut labels = given.clone();
        labels.extend(db::clusters::declared_labels(&mut *self.tx, name).await?.unwrap_or_default());
        Ok(labels)
    }

    /// Stores a FleetCluster's labels, and gives them to its cluster if that is registered. Returns whether anything
    /// changed.
    pub async fn declare_labels(&mut self, cluster: &FleetCluster, caller: &Caller) -> CallResult<bool> {
        let name = &cluster.name;
        let stored = Stored::read(&mut self.tx, name).await?;
        let after = stored.after(&cluster.labels);
        stored.check_access(name, caller)?;
        caller.check_labels(name, &after)?;
        db::clusters::declare_labels(&mut *self.tx, name, &cluster.labels).await?;
        let detail = match &stored.actual {
            Some(before) if *before != after => {
                self.set_labels(name, &after).await?;
                describe_labels(&after)
            }
            None if stored.declared.as_ref() != Some(&after) => {
                format!("{}, once it is registered", describe_labels(&after))
            }
            _ => return Ok(false),
        };
        Subject::cluster(name).note(&mut *self.tx, &caller.name, "cluster label", &detail).await?;
        Ok(true)
    }

    /// The cluster keeps the labels that it has.
    pub async fn forget_declared_labels(&mut self, name: &str, caller: &Caller) -> CallResult<()> {
        Stored::read(&mut self.tx, name).await?.check_access(name, caller)?;
        Ok(db::clusters::forget_declared_labels(&mut *self.tx, name).await?)
    }

    /// Stores a FleetCluster that `shipshape apply` has sent.
    pub async fn apply_cluster(&mut self, cluster: &FleetCluster, caller: &Caller) -> CallResult<Applied> {
        let name = &cluster.name;
        let stored = Stored::read(&mut self.tx, name).await?;
        stored.check_access(name, caller)?;
        if let Some(owner) = db::owners::of_cluster(&mut *self.tx, name).await? {
            return Err(owned_by(format_args!("cluster {name}"), &owner).into());
        }
        // A CI job applies a whole folder, in which a FleetCluster that changes nothing needs no more rights.
        let current = stored.actual.as_ref().or(stored.declared.as_ref());
        let is_changed = current != Some(&stored.after(&cluster.labels));
        if is_changed {
            caller.require(Role::Admin, &format!("changing the labels of cluster {name}"))?;
        }
        if caller.role.includes(Role::Admin) {
            self.declare_labels(cluster, caller).await?;
        }
        let key = PolicyKey { kind: FleetCluster::KIND.into(), namespace: String::new(), name: name.clone() };
        Ok(Applied {
            key: Some(key),
            result: if is_changed { "configured" } else { "unchanged" }.into(),
            clusters: stored.actual.is_some().into(),
            ..Applied::default()
        })
    }

    /// Refuses to give a cluster labels that differ from those which a synced FleetCluster names.
    pub async fn check_owned_labels(&mut self, name: &str, after: &Labels) -> CallResult<()> {
        let Some(owner) = db::owners::of_cluster(&mut *self.tx, name).await? else { return Ok(()) };
        let declared = db::clusters::declared_labels(&mut *self.tx, name).await?.unwrap_or_default();
        match declared.iter().find(|(key, value)| after.get(*key) != Some(value)) {
            Some((key, _)) => Err(owned_by(format_args!("the label {key} of cluster {name}"), &owner).into()),
            None => Ok(()),
        }
    }
}
