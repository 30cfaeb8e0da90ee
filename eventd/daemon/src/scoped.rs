//! Settings that a command makes for good, and that a script covers while it runs.

use std::collections::BTreeMap;

use crate::peer::{ConnectionId, Scope};

/// Of the values for one key, the last is in force.
pub struct Scoped<K, V>(BTreeMap<K, Vec<(Scope, V)>>);

impl<K, V> Default for Scoped<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Copy, V: Copy> Scoped<K, V> {
    /// A permanent value replaces all others, and a connection's only its own.
    pub fn set(&mut self, key: K, scope: Scope, value: Option<V>) {
        let values = self.0.entry(key).or_default();
        values.retain(|(other, _)| scope != Scope::Permanent && scope != *other);
        values.extend(value.map(|value| (scope, value)));
        if values.is_empty() {
            self.0.remove(&key);
        }
    }

    pub fn get(&self, key: K) -> Option<V> {
        self.0.get(&key)?.last().map(|(_, value)| *value)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.0.keys().copied()
    }

    pub fn permanent(&self) -> impl Iterator<Item = (K, V)> {
        let firsts = self.0.iter().map(|(key, values)| (*key, values[0]));
        firsts
            .filter_map(|(key, (scope, value))| (scope == Scope::Permanent).then_some((key, value)))
    }

    pub fn retain(&mut self, stays: impl Fn(K) -> bool) {
        self.0.retain(|key, _| stays(*key));
    }

    /// Removes a connection's values, and returns the keys for which one of them was in force.
    pub fn end(&mut self, connection: ConnectionId) -> Vec<K> {
        let ended = Scope::Connection(connection);
        let mut changed = Vec::new();
        self.0.retain(|key, values| {
            if values.last().is_some_and(|(scope, _)| *scope == ended) {
                changed.push(*key);
            }
            values.retain(|(scope, _)| *scope != ended);
            !values.is_empty()
        });
        changed
    }
}
