//! The daemon's last description of an id, for which librdmacm asks several times at each step.
//!
//! An id changes only through an action or with an event, so either ends what is kept.

use uhca_control::cm::{Action, CmEventKind, Description};

#[derive(Default)]
pub struct DescriptionCache {
    description: Option<Box<Description>>,
    /// This counts the changes, so that an answer which one has overtaken is not kept.
    changes: u64,
    /// The event that the latest action leads to. Only that one was described after the action.
    awaited: Option<CmEventKind>,
}

impl DescriptionCache {
    /// On a miss, this gives the ticket for [`Self::keep`].
    pub fn get(&self) -> Result<Description, u64> {
        self.description.as_deref().cloned().ok_or(self.changes)
    }

    pub fn keep(&mut self, ticket: u64, description: &Description) {
        if ticket == self.changes {
            self.description = Some(Box::new(description.clone()));
        }
    }

    pub fn on_action(&mut self, action: &Action) {
        self.replace(None);
        self.awaited = match action {
            Action::ResolveAddress { .. } => Some(CmEventKind::AddressResolved),
            Action::ResolveRoute { .. } => Some(CmEventKind::RouteResolved),
            Action::Connect(_) => Some(CmEventKind::ConnectResponse),
            _ => None,
        };
    }

    /// Another thread may have asked while the action was on its way.
    pub fn on_action_done(&mut self) {
        if self.awaited.is_none() {
            self.replace(None);
        }
    }

    pub fn on_event(&mut self, kind: CmEventKind, description: Option<Box<Description>>) {
        let is_current = self.awaited == Some(kind);
        self.replace(description.filter(|_| is_current));
    }

    pub fn replace(&mut self, description: Option<Box<Description>>) {
        self.description = description;
        self.changes += 1;
    }
}
