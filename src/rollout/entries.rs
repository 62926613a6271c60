//! Reading the entries and instances that a rollout depends on, and bringing the entries in line with its state.

use anyhow::{Result, anyhow, bail, ensure};

use super::store::{Store, Versioned};
use super::{Document, Refused, Rollout};
use crate::filter::Filter;
use crate::identity::ServiceName;
use crate::model::{Entry, Kind, Progress, Status, referenced};
use crate::steps::{Found, Sides, State};

impl Rollout {
    pub(super) async fn found(&self, service: &ServiceName, sides: &Sides) -> Result<Found> {
        let mut entries = Vec::new();
        for (kind, name) in sides.governed(service) {
            entries.push(self.entry(kind, &name).await?);
        }
        Ok(Found(entries))
    }

    pub(super) async fn entry(&self, kind: Kind, name: &ServiceName) -> Result<Entry> {
        self.store.document(kind, name).await?.value.entry(kind, name)
    }

    /// The filters of the stable and the canary subset as they are written now. `None` between services.
    pub(super) async fn filters(&self, State { service, sides, .. }: &State) -> Result<Option<[String; 2]>> {
        if !sides.are_subsets {
            return Ok(None);
        }
        let found = Found(vec![self.entry(Kind::ServiceResolver, service).await?]);
        Ok(Some([&sides.stable, &sides.canary].map(|subset| found.filter(subset).unwrap_or_default().into())))
    }

    /// How many instances of a revision are not known to be failing.
    pub async fn healthy(&self, state: &State, selects: &str) -> Result<usize> {
        let (name, filter) = if state.sides.are_subsets { ("", selects) } else { (selects, "") };
        let filter = Filter::parse(filter).map_err(|error| anyhow!("the filter `{filter}` is invalid: {error}"))?;
        let service = referenced(&state.service, "", name);
        let (instances, _) = crate::compile::instances(&self.store.instances(&service).await?, &service);
        Ok(instances
            .iter()
            .filter(|instance| instance.status() != Status::Critical && filter.matches(instance))
            .count())
    }

    /// False if the state or an entry changed meanwhile. The state is looked at between each read and its write, so
    /// whoever changes it later also writes later.
    pub(super) async fn apply(&self, state: &State) -> Result<bool> {
        for (kind, name) in state.governed() {
            let Versioned { value: document, version } = self.store.document(kind, &name).await?;
            let Some((entry, value)) = self.edit(state, kind, &name, &document).await? else { continue };
            let is_current = self.state().await?.orders() == state.orders();
            if !is_current || !self.store.put(&entry, Versioned { value, version }).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes every kind of edit that the release may need, in memory, so that none fails once traffic has moved.
    pub(super) async fn rehearse(&self, state: &State) -> Result<()> {
        let mut documents = Vec::new();
        for (kind, name) in state.governed() {
            documents.push((kind, self.store.document(kind, &name).await?, name));
        }
        for stage in state.stages() {
            let mut entries = Vec::new();
            for (kind, Versioned { value: document, version }, name) in &mut documents {
                if let Some((entry, edited)) = self.edit(&stage, *kind, name, document).await? {
                    if let (Store::Files(files), None) = (&self.store, version) {
                        files.check_room(&entry, document)?;
                    }
                    *document = edited;
                }
                entries.push(document.entry(*kind, name)?);
            }
            if let Store::Files(files) = &self.store
                && let errors @ [_, ..] = &files.errors(&state.service, &entries)[..]
            {
                bail!(Refused(errors.to_vec()));
            }
        }
        Ok(())
    }

    /// `None` if it is as it should be.
    async fn edit(
        &self,
        state: &State,
        kind: Kind,
        name: &ServiceName,
        old: &Document,
    ) -> Result<Option<(Entry, Document)>> {
        let entry = old.entry(kind, name)?;
        let mut wanted = state.wanted(&entry);
        if let Store::Consul(consul) = &self.store
            && !consul.keeps_meta(&state.service).await?
        {
            wanted.meta.remove(Progress::KEY);
            ensure!(
                wanted.meta.is_empty(),
                "setMirrorRoute needs Consul 1.8.4 or later; upgrade it, or remove the step"
            );
        }
        if wanted == entry {
            return Ok(None);
        }
        let edited = old.rewritten(&wanted)?;
        Ok(Some((wanted, edited)))
    }
}
