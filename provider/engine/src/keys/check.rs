//! The check of key, domain, range and rights, and the report of what missed.

use std::sync::Arc;

use uhca_hal::{Memory, Pieces};
use uhca_wire::{Qpn, Reth};

use super::table::KeyScope;
use super::{Access, KeyUse, Keys, ProtectionDomain, Region};
use crate::Sge;

const CACHED: usize = 64;

/// An access failed its check. The cause has been logged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Denied;

#[derive(Clone, Copy)]
struct Cached {
    key: u32,
    epoch: u64,
    region: Region,
    scope: KeyScope,
}

/// One engine's view of the key table. Its cache spares threads a common lock.
pub(crate) struct KeyChecker {
    pub keys: Arc<Keys>,
    cache: Box<[Option<Cached>; CACHED]>,
}

/// One access to check.
struct MemoryAccess {
    pd: ProtectionDomain,
    key: u32,
    address: u64,
    len: u64,
    needs: Access,
    /// The queue pair that a peer's request came in on.
    peer_of: Option<Qpn>,
}

impl MemoryAccess {
    #[inline(always)]
    fn validate(&self, region: &Region, scope: KeyScope) -> Result<Memory<'static>, &'static str> {
        match (scope, self.peer_of) {
            (KeyScope::All, _) | (KeyScope::Peers, Some(_)) => {}
            (KeyScope::PeerOf(bound), Some(qp)) if bound == qp => {}
            (_, Some(_)) => return Err("goes through a QP that did not bind"),
            (_, None) => return Err("is local, but the key is that of a window:"),
        }
        // As on mlx5, the key of a null region is the device's, and serves in any domain.
        if region.pd != self.pd && !region.memory.memory().is_null() {
            return Err("is in another protection domain than");
        }
        if !region.access.contains(self.needs) {
            return Err("needs a right that is not among those of");
        }
        region.slice(self.address, self.len).ok_or("is not inside")
    }
}

impl KeyChecker {
    pub fn new(keys: Arc<Keys>) -> Self {
        Self { keys, cache: Box::new([None; CACHED]) }
    }

    #[inline(always)]
    fn find(&mut self, key: u32) -> Option<&Cached> {
        let epoch = self.keys.epoch();
        let slot = &mut self.cache[(key >> 8) as usize % CACHED];
        if !slot.as_ref().is_some_and(|cached| cached.key == key && cached.epoch == epoch) {
            let found = self.keys.find(key).filter(|_| self.keys.observer.get().is_none());
            *slot = found.map(|(region, scope)| Cached { key, epoch, region, scope });
        }
        slot.as_ref()
    }

    #[inline(always)]
    fn check(&mut self, access: &MemoryAccess) -> Option<Memory<'static>> {
        let cached = self.find(access.key)?;
        access.validate(&cached.region, cached.scope).ok()
    }

    /// The fast path of [`Self::local`], for a list of one entry that passes its checks.
    #[inline(always)]
    pub fn only_entry<'a>(
        &mut self,
        pd: ProtectionDomain,
        sges: &[Sge],
        needs: Access,
    ) -> Option<Memory<'a>> {
        let &[Sge { address, len, lkey: key }] = sges else { return None };
        self.check(&MemoryAccess { pd, key, address, len: len.into(), needs, peer_of: None })
    }

    /// The memory of the SGEs of work request `id`. Empty ones name none, and are not checked.
    pub fn local<'a>(
        &mut self,
        (qp, id): (Qpn, u64),
        pd: ProtectionDomain,
        sges: &[Sge],
        needs: Access,
    ) -> Result<Pieces<'a>, Denied> {
        let mut pieces = Pieces::new();
        for (index, sge) in sges.iter().enumerate().filter(|(_, sge)| sge.len > 0) {
            let key = sge.lkey;
            let address = sge.address;
            let len = sge.len.into();
            let access = MemoryAccess { pd, key, address, len, needs, peer_of: None };
            pieces.push(match self.check(&access) {
                Some(memory) => memory,
                None => self.check_uncached(qp, Some((id, index)), &access)?,
            });
        }
        Ok(pieces)
    }

    /// The memory that a peer names. The owner may have unmapped it, so it is guarded. An empty
    /// range is not checked.
    #[inline]
    pub fn remote(
        &mut self,
        qp: Qpn,
        pd: ProtectionDomain,
        reth: &Reth,
        needs: Access,
    ) -> Result<Memory<'static>, Denied> {
        if reth.len == 0 {
            return Ok(Memory::of(&[]));
        }
        let key = reth.rkey;
        let address = reth.address;
        let len = reth.len.into();
        let access = MemoryAccess { pd, key, address, len, needs, peer_of: Some(qp) };
        match self.check(&access) {
            Some(memory) => Ok(memory.guarded()),
            None => self.check_uncached(qp, None, &access).map(Memory::guarded),
        }
    }

    /// The region with this key. A window does not count: any thread can close it at any time.
    /// Nor does a region of an observed table, which no peer may reach unseen.
    #[inline]
    pub fn region(&mut self, key: u32) -> Option<Region> {
        self.find(key).filter(|cached| cached.scope == KeyScope::All).map(|cached| cached.region)
    }

    /// Serves an access that is denied, and every access to an observed table.
    #[cold]
    fn check_uncached(
        &self,
        qp: Qpn,
        entry: Option<(u64, usize)>,
        access: &MemoryAccess,
    ) -> Result<Memory<'static>, Denied> {
        let observer = self.keys.observer.get();
        let &MemoryAccess { key, address, len, needs, .. } = access;
        let key_use = KeyUse { qp, entry, key, address, len, needs };
        if let Some(memory) = self.keys.check(access) {
            observer.inspect(|it| it.on_access(&key_use, memory));
            return Ok(memory);
        }
        if observer.is_some() || log::log_enabled!(log::Level::Warn) {
            let cause = self.keys.explain(access);
            match entry {
                Some((id, index)) => log::warn!("QP {qp}, request {id:#x}, entry {index}: {cause}"),
                None => log::warn!("QP {qp}, a request of its peer: {cause}"),
            }
            observer.inspect(|it| it.on_denial(&key_use, &cause));
        }
        Err(Denied)
    }
}

impl Keys {
    /// Gives the memory that an entry of a work request names now, or says why it names none.
    pub fn check_entry(
        &self,
        pd: ProtectionDomain,
        &Sge { address, len, lkey: key }: &Sge,
        needs: Access,
    ) -> Result<Memory<'static>, String> {
        let access = MemoryAccess { pd, key, address, len: len.into(), needs, peer_of: None };
        self.check(&access).ok_or_else(|| self.explain(&access))
    }

    fn check(&self, access: &MemoryAccess) -> Option<Memory<'static>> {
        let (region, scope) = self.find(access.key)?;
        access.validate(&region, scope).ok()
    }

    fn explain(&self, access: &MemoryAccess) -> String {
        let span = |start: u64, len: u64| {
            format!("{start:#x}..{:#x}", u128::from(start) + u128::from(len))
        };
        let key = access.key;
        let range = span(access.address, access.len);
        let cause = match self.find(key) {
            None => format!("has key {key:#x}, which is stale or was never given out"),
            Some((region, scope)) => {
                let how = access.validate(&region, scope).err().unwrap_or("missed");
                let bounds = span(region.iova, region.memory.memory().len() as u64);
                let rights = region.access.iter_names().map(|(name, _)| format!(" {name}"));
                format!("{how} region {key:#x} ({bounds}{})", rights.collect::<String>())
            }
        };
        let hint = match self.covering(access.pd, access.address, access.len) {
            None => "; no region of the protection domain holds that range".to_owned(),
            Some(other) if other != key => format!("; region {other:#x} holds that range"),
            Some(_) => String::new(),
        };
        format!("{range} {cause}{hint}")
    }
}
