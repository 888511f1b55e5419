//! Goes through a cache a few milliseconds at a time. The agent has one thread, and a cache may hold 100,000 pods.

use std::ops::Bound;

use shipshape_core::{object::ObjectKey, reach::Scope};

use super::{Contents, TimeSlice};

/// The cache may change between two slices. An object that is there throughout is visited exactly once.
pub struct Cursor {
    scope: Scope,
    from: Bound<ObjectKey>,
}

impl Cursor {
    pub fn over(scope: &Scope) -> Self {
        let first = ObjectKey { namespace: scope.request_namespace().into(), name: "".into() };
        Self { scope: scope.clone(), from: Bound::Included(first) }
    }

    /// Visits the next objects for one slice of time. Returns true once none is left.
    pub fn advance<T>(&mut self, contents: &Contents<T>, mut visit: impl FnMut(&ObjectKey, &T)) -> bool {
        let slice = TimeSlice::begin();
        for (key, object) in contents.objects.range((self.from.clone(), Bound::Unbounded)) {
            if !self.scope.contains(&key.namespace) {
                break;
            }
            visit(key, object);
            if slice.is_over() {
                self.from = Bound::Excluded(key.clone());
                return false;
            }
        }
        true
    }
}

/// Visits the next items for one slice of time. Returns true once none is left.
pub fn drain_slice<T>(items: &mut impl Iterator<Item = T>, mut visit: impl FnMut(T)) -> bool {
    let slice = TimeSlice::begin();
    for item in items {
        visit(item);
        if slice.is_over() {
            return false;
        }
    }
    true
}
