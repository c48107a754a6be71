//! An amount, such as the bytes written, by sender and by key shape.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ranking::Ranking;
use crate::{
    guard::{ShapeFolder, fingerprint_of},
    observe::Sender,
};

/// A key shape on one endpoint.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EndpointShape {
    pub shape: String,
    pub endpoint: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Breakdown<const WINDOW: u64 = 60> {
    pub clients: Ranking<Sender, WINDOW>,
    pub shapes: Ranking<EndpointShape, WINDOW>,
}

impl<const WINDOW: u64> Breakdown<WINDOW> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { clients: Ranking::with_capacity(capacity), shapes: Ranking::with_capacity(capacity) }
    }

    /// Divides the amount evenly among the shapes.
    pub fn add(&mut self, sender: &Sender, shapes: &[EndpointShape], amount: f64) {
        if amount > 0.0 {
            self.clients.add_sender(sender, amount);
            shapes.iter().for_each(|it| self.shapes.add_shape(it, amount / shapes.len() as f64));
        }
    }

    pub fn refold(&mut self, folder: &ShapeFolder) {
        self.shapes.regroup(|shape| shape.refold(folder), |_, _| {});
    }

    pub(super) fn advance(&mut self, second: u64) {
        self.clients.advance(second);
        self.shapes.advance(second);
    }
}

impl<const WINDOW: u64> Ranking<Sender, WINDOW> {
    /// An app has one entry, however many endpoints and users it has.
    pub fn add_sender(&mut self, sender: &Sender, weight: f64) {
        self.add(sender.app_id(), weight, || sender.clone().grouped()).keep_common(sender);
    }
}

impl<const WINDOW: u64> Ranking<EndpointShape, WINDOW> {
    pub fn add_shape(&mut self, shape: &EndpointShape, weight: f64) {
        self.add(fingerprint_of(shape), weight, || shape.clone());
    }
}

impl EndpointShape {
    /// Applies the folds that were learned since it was made, and returns its new fingerprint.
    pub(super) fn refold(&mut self, folder: &ShapeFolder) -> u64 {
        self.shape = folder.refold(&self.shape);
        fingerprint_of(&*self)
    }
}
