//! The graph of owner references, which says what Kubernetes' garbage collector would delete after an owner.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use smallvec::SmallVec;

use super::{
    Keep,
    protection::{is_installed, is_retained_volume},
    remade::is_remade,
};
use crate::object::{Object, ObjectKey, Resource};

/// Stands for a UID or a resourceVersion in less memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(u64);

impl Digest {
    pub fn of(value: &(impl Hash + ?Sized)) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// An object that has an owner.
#[derive(Clone, Debug)]
pub struct Dependent {
    pub kind: Arc<Resource>,
    pub key: ObjectKey,
    pub uid: Digest,
    pub resource_version: Digest,
    pub keep: Keep,
    /// A controller makes it again, or it is on its way out already. Either way, it is not archived.
    pub is_transient: bool,
    owners: SmallVec<[Digest; 1]>,
    /// The list in which it was last seen.
    epoch: u32,
}

struct KindState {
    kind: Arc<Resource>,
    /// How many lists have begun.
    epoch: u32,
    has_had_dependents: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    owner: Digest,
    dependent: Digest,
}

#[derive(Default)]
pub struct Family {
    by_uid: HashMap<Digest, Box<Dependent>>,
    edges: BTreeSet<Edge>,
    kinds: HashMap<Resource, KindState>,
}

impl Family {
    pub fn begin_list(&mut self, kind: &Resource) {
        let new = || KindState { kind: Arc::new(kind.clone()), epoch: 0, has_had_dependents: false };
        self.kinds.entry(kind.clone()).or_insert_with(new).epoch += 1;
    }

    pub fn end_list(&mut self, kind: &Resource) {
        let Some(state) = self.kinds.get(kind).filter(|state| state.has_had_dependents) else { return };
        let is_stale =
            |dependent: &Dependent| Arc::ptr_eq(&dependent.kind, &state.kind) && dependent.epoch != state.epoch;
        let stale: Vec<Digest> = self.by_uid.values().filter(|one| is_stale(one)).map(|one| one.uid).collect();
        for uid in stale {
            self.remove_uid(uid);
        }
    }

    pub fn forget(&mut self, kind: &Resource) {
        self.begin_list(kind);
        self.end_list(kind);
        self.kinds.remove(kind);
    }

    /// Only the object's metadata is read. Its kind's first list must have begun.
    pub fn upsert(&mut self, kind: &Resource, object: &Object) {
        let uid = Digest::of(object.uid());
        self.remove_uid(uid);
        let owners: SmallVec<[Digest; 1]> = object.owners().map(|owner| Digest::of(owner.uid())).collect();
        if owners.is_empty() {
            return;
        }
        let Some(state) = self.kinds.get_mut(kind) else { return };
        state.has_had_dependents = true;
        self.edges.extend(owners.iter().map(|owner| Edge { owner: *owner, dependent: uid }));
        let dependent = Dependent {
            kind: state.kind.clone(),
            key: object.key(),
            uid,
            resource_version: Digest::of(object.resource_version()),
            keep: if is_installed(object) || is_retained_volume(object) { Keep::Forever } else { Keep::of(object) },
            is_transient: object.is_terminating() || is_remade(kind, object),
            owners,
            epoch: state.epoch,
        };
        self.by_uid.insert(uid, Box::new(dependent));
    }

    pub fn remove(&mut self, object: &Object) {
        self.remove_uid(Digest::of(object.uid()));
    }

    fn remove_uid(&mut self, uid: Digest) {
        let Some(removed) = self.by_uid.remove(&uid) else { return };
        for owner in removed.owners {
            self.edges.remove(&Edge { owner, dependent: uid });
        }
    }

    /// Whether any object of this kind has been seen with an owner.
    pub fn has_had_dependents(&self, kind: &Resource) -> bool {
        self.kinds.get(kind).is_some_and(|state| state.has_had_dependents)
    }

    fn edges_from(&self, owner: Digest) -> impl Iterator<Item = &Edge> {
        let onwards = self.edges.range(Edge { owner, dependent: Digest::default() }..);
        onwards.take_while(move |edge| edge.owner == owner)
    }

    /// All that `owners` own, at any depth. An object with a further owner counts too, since that one may go next.
    pub fn under(&self, owners: &[Digest]) -> Vec<&Dependent> {
        let mut found = vec![];
        // Most objects own nothing, and each deletion asks several times.
        if owners.iter().all(|owner| self.edges_from(*owner).next().is_none()) {
            return found;
        }
        // Owner references may form a cycle, so each object is visited once.
        let mut visited: HashSet<Digest> = owners.iter().copied().collect();
        let mut to_visit = owners.to_vec();
        while let Some(owner) = to_visit.pop() {
            for edge in self.edges_from(owner) {
                if visited.insert(edge.dependent) {
                    found.push(&*self.by_uid[&edge.dependent]);
                    to_visit.push(edge.dependent);
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn widgets() -> Resource {
        Resource::new("example.org/v1", "Widget", "widgets", true)
    }

    fn owned(uid: &str, owner: &str) -> Object {
        crate::yaml(&format!("metadata: {{name: {uid}, uid: {uid}, ownerReferences: [{{uid: {owner}}}]}}"))
    }

    fn names_under(family: &Family, owner: &str) -> BTreeSet<String> {
        family.under(&[Digest::of(owner)]).iter().map(|dependent| dependent.key.to_string()).collect()
    }

    /// A cycle of two Widgets, one of which owns a pod.
    fn family() -> Family {
        let mut family = Family::default();
        family.begin_list(&widgets());
        family.begin_list(&Resource::pods());
        family.upsert(&widgets(), &owned("top", "middle"));
        family.upsert(&widgets(), &owned("middle", "top"));
        family.upsert(&Resource::pods(), &owned("pod", "middle"));
        family
    }

    #[test]
    fn dependents_are_found_at_any_depth_and_through_a_cycle() {
        let family = family();
        assert_eq!(names_under(&family, "top"), BTreeSet::from(["middle".into(), "pod".into()]));
        assert!(names_under(&family, "pod").is_empty());
    }

    #[test]
    fn an_object_that_gets_another_owner_leaves_the_first() {
        let mut family = family();
        family.upsert(&Resource::pods(), &owned("pod", "other"));
        assert_eq!(names_under(&family, "top"), BTreeSet::from(["middle".into()]));
        assert_eq!(names_under(&family, "other"), BTreeSet::from(["pod".into()]));
    }

    #[test]
    fn a_list_drops_what_it_does_not_show_of_its_own_kind_alone() {
        let mut family = family();
        family.begin_list(&Resource::pods());
        assert_eq!(names_under(&family, "top").len(), 2);
        family.end_list(&Resource::pods());
        assert_eq!(names_under(&family, "top"), BTreeSet::from(["middle".into()]));

        family.forget(&widgets());
        assert!(family.edges.is_empty());
    }
}
