//! Which commands delete keys: the one definition for `@delete`, the rules and the undo store.

use super::{Command, Condition, Effect, Elements, Expiry, Keys, Role, Spec};

impl Spec {
    /// Whether such a command can make a key go away. This is `@delete`.
    pub fn may_delete(&self) -> bool {
        use Effect::*;
        // Modules do not declare what they delete, so their commands go by name.
        let is_named_so = || {
            ["DEL", "DROP", "FORGET", "POP", "REM", "TRIM"]
                .iter()
                .any(|verb| self.name.contains(verb))
        };
        // A store whose result is empty deletes its destination.
        matches!(self.effect, Deletes(_) | Expires | Renames | Moves | Replaces | Stores | Opaque)
            || self.keys == Keys::Migrate
            || (self.role == Role::Unknown && self.writes())
            || self.damage().is_some()
            || self.removes_elements()
            || matches!(self.name, "HEXPIRE" | "HPEXPIRE" | "HEXPIREAT" | "HPEXPIREAT")
            || (self.is_outside_table() && self.writes() && is_named_so())
    }

    /// Whether such a command deletes with some options: REPLACE, or an expiry that has passed.
    pub fn may_delete_by_option(&self) -> bool {
        self.may_destroy_keys() || matches!(self.name, "HGETEX" | "HSETEX")
    }

    /// Whether [`Command::for_each_destroyed_key`] can visit a key of such a command.
    pub fn may_destroy_keys(&self) -> bool {
        use Effect::*;
        matches!(
            self.effect,
            Deletes(_) | Replaces | Stores | Renames | Copies | Restores | Expires
        ) || self.effect == MayExpire
            || matches!(self.name, "SET" | "MSETEX")
    }

    /// Whether the command takes elements out of a collection, which goes away with its last one.
    pub fn removes_elements(&self) -> bool {
        matches!(self.elements(), Elements::Removes | Elements::Pops)
    }

    /// What such a command can do to keys that it does not name. [`Command::damage`] also looks at
    /// the options.
    pub fn damage(&self) -> Option<&'static str> {
        match self.name.trim_start_matches('_') {
            "FLUSHALL" => Some("erase every database"),
            "FLUSHDB" => Some("erase the whole database"),
            "SWAPDB" => Some("swap two databases under their clients"),
            "CLUSTER FLUSHSLOT" => Some("erase every key of a slot"),
            "FT.DROP" | "FT._DROPIFX" | "FT.DROPINDEX" | "FT._DROPINDEXIFX" => {
                Some("erase every key of an index")
            }
            _ => None,
        }
    }
}

impl<'a> Command<'a> {
    /// [`Spec::may_delete`], a write whose expiry has passed at this Unix time, or one with REPLACE.
    pub fn may_delete(&self, unix_millis: i64) -> bool {
        let expires_fields = match self.field_expiry() {
            Expiry::In(millis) => millis <= 0,
            Expiry::At(millis) => millis <= unix_millis,
            Expiry::Unnamed | Expiry::Keep | Expiry::Persist => false,
        };
        let mut deletes =
            self.spec.may_delete() || self.expires_at_once(unix_millis) || expires_fields;
        if matches!(self.spec.effect, Effect::Copies | Effect::Restores) {
            self.for_each_destroyed_key(unix_millis, |_| deletes = true);
        }
        deletes
    }

    /// What the command does to keys that it does not name.
    pub fn damage(&self) -> Option<&'static str> {
        let keeps_keys = match self.name().trim_start_matches('_') {
            "FT.DROP" | "FT._DROPIFX" => self.arg_count() == 3 && self.is_option(2, "KEEPDOCS"),
            "FT.DROPINDEX" | "FT._DROPINDEXIFX" => !self.has_option(2, "DD"),
            _ => false,
        };
        self.spec.damage().filter(|_| !keeps_keys)
    }

    /// Whether the command gives its key an expiry that has passed at this Unix time.
    pub fn expires_at_once(&self, unix_millis: i64) -> bool {
        match self.expiry() {
            // Other commands answer a relative expiry below 1 with an error.
            Expiry::In(millis) => millis <= 0 && self.spec.effect == Effect::Expires,
            Expiry::At(millis) => millis <= unix_millis,
            Expiry::Unnamed | Expiry::Keep | Expiry::Persist => false,
        }
    }

    /// Visits each key that the command, if it succeeds, deletes or wholly replaces by name.
    /// A plain SET is an ordinary write and does not count. For the database of the keys, see
    /// [`destination_db`](Self::destination_db).
    pub fn for_each_destroyed_key(&self, unix_millis: i64, visit: impl FnMut(&'a [u8])) {
        let only_creates =
            || self.set_options().is_some_and(|options| options.condition == Condition::IfAbsent);
        let (skipped, count) = match self.spec.effect {
            Effect::Deletes(_) => (0, usize::MAX),
            Effect::Replaces => (0, 1),
            Effect::Stores => (1, 1),
            Effect::Renames if self.name() == "RENAME" && self.arg(1) != self.arg(2) => (1, 1),
            Effect::Copies if self.has_option(3, "REPLACE") => (1, 1),
            Effect::Restores if self.has_option(4, "REPLACE") => (0, 1),
            Effect::Expires | Effect::MayExpire | Effect::Sets
                if self.expires_at_once(unix_millis) && !only_creates() =>
            {
                (0, usize::MAX)
            }
            _ => return,
        };
        self.keys().skip(skipped).take(count).for_each(visit);
    }

    /// The database that COPY's DB option names.
    pub fn destination_db(&self) -> Option<u32> {
        let options = if self.spec.effect == Effect::Copies { 3..self.arg_count() } else { 0..0 };
        let option = options.rev().find(|&at| self.is_option(at, "DB"))?;
        self.integer(option + 1)?.try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use crate::command::CommandBuf;

    #[test]
    fn destroyed_keys_are_those_that_lose_their_whole_value() {
        for (line, expected) in [
            ("DEL a b", "a b"),
            ("DELEX a IFEQ b", "a"),
            ("EXPIRE a 0", "a"),
            ("EXPIRE a 1", ""),
            ("PEXPIREAT a 5000", "a"),
            ("PEXPIREAT a 5001", ""),
            ("GETEX a EXAT 1", "a"),
            ("SET a v PXAT 1", "a"),
            ("SET a v NX PXAT 1", ""),
            ("SET a v", ""),
            ("RENAME a b", "b"),
            ("RENAME a a", ""),
            ("RENAMENX a b", ""),
            ("COPY a b DB 2 replace", "b"),
            ("COPY a REPLACE", ""),
            ("RESTORE a 0 payload REPLACE", "a"),
            ("RESTORE a 0 REPLACE", ""),
            ("ZUNIONSTORE to 2 a b", "to"),
            ("BITOP AND to a", "to"),
            ("SORT a STORE to", "to"),
            ("SORT a", ""),
            ("HDEL a f", ""),
        ] {
            let (mut buffer, mut keys) = (CommandBuf::from_line(line), Vec::new());
            let command = buffer.command();
            command.for_each_destroyed_key(5000, |key| keys.push(key));
            assert_eq!(keys.join(&b' '), expected.as_bytes(), "{line}");
            assert!(keys.is_empty() || command.spec.may_destroy_keys(), "{line}");
        }
    }

    #[test]
    fn dropping_an_index_erases_keys_only_when_asked_to() {
        for (line, erases) in [
            ("FT.DROPINDEX idx", false),
            ("FT.DROPINDEX DD", false),
            ("ft.dropindex idx dd", true),
            ("FT.DROP idx", true),
            ("_FT.DROP KEEPDOCS", true),
            ("FT.DROP idx KEEPDOCS", false),
        ] {
            assert_eq!(CommandBuf::from_line(line).command().damage().is_some(), erases, "{line}");
        }
    }

    #[test]
    fn removing_fields_or_elements_can_make_a_key_go_away() {
        for (line, deletes) in [
            ("HEXPIRE k 0 FIELDS 1 f", true),
            ("HPEXPIREAT k 9000 FIELDS 1 f", true),
            ("HGETEX k EX 0 FIELDS 1 f", true),
            ("HSETEX k PXAT 5000 FIELDS 1 f v", true),
            ("LMOVEM a b LEFT LEFT COUNT 9 BULK", true),
            ("BLMOVEM a b LEFT LEFT 0", true),
            ("HSETEX k PXAT 5001 FIELDS 1 f v", false),
            ("HSETEX k FIELDS 1 EX 0", false),
            ("HGETEX k PERSIST FIELDS 1 f", false),
        ] {
            let mut buffer = CommandBuf::from_line(line);
            let command = buffer.command();
            assert_eq!(command.may_delete(5000), deletes, "{line}");
            assert!(command.spec.may_delete() || command.spec.may_delete_by_option(), "{line}");
        }
    }
}
