//! A cache of one value.

/// One value, which is valid only for the key that it was stored with.
pub(crate) struct Cached<K, V>(Option<(K, V)>);

impl<K, V> Default for Cached<K, V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: PartialEq, V> Cached<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        let (stored, value) = self.0.as_ref()?;
        (stored == key).then_some(value)
    }

    /// Frees the value if it is for another key.
    pub fn free_unless(&mut self, key: &K) {
        if self.get(key).is_none() {
            self.0 = None;
        }
    }

    /// Returns the value for a key. A stale one is freed before the next is made, since both may be large.
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        self.free_unless(&key);
        &mut self.0.get_or_insert_with(|| (key, make())).1
    }
}
