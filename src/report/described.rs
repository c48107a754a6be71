//! Works out a command's sender and key shapes once, for both the findings and the rankings.

use bstr::ByteSlice;

use super::{input::AuditRecord, memo::Memo};
use crate::{command::Spec, guard::write_shape, observe::Sender};

pub struct DescribedCommand<'a> {
    pub record: &'a AuditRecord<'a>,
    pub spec: &'static Spec,
    /// The same for all instances of a service.
    pub sender: &'a Sender,
    /// The sender with the name and address of its instance.
    pub instance: &'a Sender,
    /// One for each key, not yet folded.
    pub shapes: &'a [String],
}

#[derive(Default)]
pub struct Describer {
    senders: Memo<(Sender, Sender)>,
    /// Kept between commands, to spare an allocation for each key.
    shapes: Vec<String>,
}

impl Describer {
    /// Without `with_shapes`, the command seems to have no keys.
    pub fn describe<'a>(
        &'a mut self,
        record: &'a AuditRecord,
        spec: &'static Spec,
        with_shapes: bool,
    ) -> DescribedCommand<'a> {
        let (sender, instance) = self
            .senders
            .get(record.sender_fields(), || (record.sender().grouped(), record.sender()));
        let keys = if with_shapes { record.keys_or_shapes() } else { &[] };
        if self.shapes.len() < keys.len() {
            self.shapes.resize(keys.len(), String::new());
        }
        for (key, shape) in keys.iter().zip(&mut self.shapes) {
            match record.shapes.is_empty() {
                true => write_shape(key, shape),
                false => (*key.to_str_lossy()).clone_into(shape),
            }
        }
        DescribedCommand { record, spec, sender, instance, shapes: &self.shapes[..keys.len()] }
    }
}
