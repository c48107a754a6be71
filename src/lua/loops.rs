//! Decides whether a loop has a bound. A loop that is not understood counts as bounded, since a
//! wrong finding does more harm than a missed one.

use super::LoopKind;
use super::budget::Budget;
use super::code::{CommandClass, ScriptCode};
use super::exits::{ExitCondition, Exits, HUGE_ROUNDS};
use super::flow::{ArgRef, Callee};
use super::loop_body::LoopBody;
use super::syntax::{Id, Kind, ROOT};
use super::value::{Part, Value};
use crate::command::{Elements, Spec};

/// The loops that have no bound, in source order.
pub fn unbounded(code: &ScriptCode, budget: &mut Budget) -> Vec<(Id, LoopKind)> {
    let judged = |id| {
        let kind = code.judge(id, budget)?;
        // A verdict reached as the budget ran out may have missed an exit.
        budget.spend(1).map(|()| (id, kind))
    };
    code.flow.syntax.subtree(ROOT).filter_map(judged).collect()
}

impl ScriptCode<'_> {
    fn judge(&self, id: Id, budget: &mut Budget) -> Option<LoopKind> {
        let syntax = self.flow.syntax;
        match (syntax.kind(id), syntax.children(id)) {
            (Kind::While, &[condition, ..]) => self.conditional(id, condition, false, budget),
            (Kind::Repeat, &[.., condition]) => self.conditional(id, condition, true, budget),
            (Kind::For, &[clause, ..]) => {
                self.counted(id, clause, budget).or_else(|| self.visiting(clause, budget))
            }
            _ => None,
        }
    }

    fn conditional(
        &self,
        id: Id,
        condition: Id,
        ends_when: bool,
        budget: &mut Budget,
    ) -> Option<LoopKind> {
        if matches!(self.flow.values(condition), [only] if only.is_constant() && only.is_falsy() != ends_when)
        {
            return None;
        }
        let exits = Exits(LoopBody { code: self, id });
        let in_body = exits.of_body(budget)?;
        let mut exit_conditions = exits.exit_conditions(vec![(condition, ends_when)], budget)?;
        if in_body.is_empty() && exit_conditions.iter().all(|exit| *exit == ExitCondition::Fixed) {
            return (!self.can_raise(id, budget)?).then_some(LoopKind::Endless);
        }
        exit_conditions.extend(in_body);
        if exit_conditions.contains(&ExitCondition::Cap) {
            None
        } else if exit_conditions.contains(&ExitCondition::CursorEnd) {
            Some(LoopKind::FullScan)
        } else if exit_conditions.contains(&ExitCondition::EmptyRead)
            && self.reads_pages(id, budget)?
            && !self.removes(id, budget)?
        {
            Some(LoopKind::Paging)
        } else if exit_conditions.contains(&ExitCondition::Found) {
            None
        } else if exit_conditions.contains(&ExitCondition::EmptyPop)
            || (exit_conditions.contains(&ExitCondition::EmptyRead) && self.removes(id, budget)?)
        {
            Some(LoopKind::Drain)
        } else {
            exit_conditions.contains(&ExitCondition::HugeCount).then_some(LoopKind::HugeCount)
        }
    }

    fn counted(&self, id: Id, clause: Id, budget: &mut Budget) -> Option<LoopKind> {
        let (flow, syntax) = (self.flow, self.flow.syntax);
        let (Kind::NumericClause, [_, start, limit, step @ ..]) =
            (syntax.kind(clause), syntax.children(clause))
        else {
            return None;
        };
        let (start, limit) = (flow.number(*start)?, flow.number(*limit)?);
        let step = step.first().map_or(Some(1.0), |step| flow.number(*step))?;
        let kind = match step {
            0.0 if start >= limit => LoopKind::Endless,
            _ if step != 0.0 && (limit - start) / step + 1.0 >= HUGE_ROUNDS => LoopKind::HugeCount,
            _ => return None,
        };
        let exit_conditions = Exits(LoopBody { code: self, id }).of_body(budget)?;
        (!exit_conditions.contains(&ExitCondition::Cap)
            && !exit_conditions.contains(&ExitCondition::Found))
        .then_some(kind)
    }

    /// Judges a `for` by the replies that its clause is built from.
    fn visiting(&self, clause: Id, budget: &mut Budget) -> Option<LoopKind> {
        let syntax = self.flow.syntax;
        let mut pending = match syntax.kind(clause) {
            Kind::NumericClause => syntax.children(clause).get(1..)?.to_vec(),
            _ => syntax
                .list(*syntax.list(clause, Kind::Expressions).first()?, Kind::Arguments)
                .to_vec(),
        };
        while let Some(id) = pending.pop() {
            budget.spend(1)?;
            // Arguments of calls are not searched, since `math.min(#all, 100)` is a cap.
            if matches!(syntax.kind(id), Kind::Operation(_) | Kind::Parentheses) {
                pending.extend(syntax.children(id));
            }
            for value in self.flow.values(id) {
                if let Value::Reply(call, Part::Whole | Part::Length) = *value
                    && self
                        .commands(call, budget)?
                        .iter()
                        .any(|(spec, arg)| self.is_whole(spec, *arg))
                {
                    return Some(LoopKind::WholeCollection);
                }
            }
        }
        None
    }

    /// Whether the command returns a collection, or its size, with no limit.
    fn is_whole(&self, spec: &Spec, name: ArgRef) -> bool {
        let flow = self.flow;
        let is = |position, word: &str| {
            flow.argument_values(name.plus(position)).iter().any(|value| {
                match flow.texts.get(*value) {
                    Some(text) => text.eq_ignore_ascii_case(word.as_bytes()),
                    None => value.as_number().is_some_and(|number| word.parse() == Ok(number)),
                }
            })
        };
        let has_option = |word| (4..9).any(|position| is(position, word));
        match spec.name {
            _ if matches!(spec.elements(), Elements::Counts | Elements::ReadsAll) => true,
            "ZRANGE" if has_option("BYSCORE") || has_option("BYLEX") => !has_option("LIMIT"),
            "LRANGE" | "ZRANGE" | "ZREVRANGE" => is(2, "0") && is(3, "-1"),
            "ZRANGEBYSCORE" | "ZREVRANGEBYSCORE" | "ZRANGEBYLEX" | "ZREVRANGEBYLEX" => {
                !has_option("LIMIT")
            }
            "XRANGE" | "XREVRANGE" => !has_option("COUNT"),
            _ => false,
        }
    }

    /// Whether the loop reads a range of a collection whose bounds change from round to round.
    fn reads_pages(&self, the_loop: Id, budget: &mut Budget) -> Option<bool> {
        let (syntax, body) = (self.flow.syntax, LoopBody { code: self, id: the_loop });
        for call in syntax.subtree(the_loop).filter(|&id| syntax.kind(id) == Kind::Call) {
            let is_range = |spec: &Spec| {
                spec.elements() == Elements::ReadsSome
                    && (spec.name.contains("RANGE") || spec.name == "LINDEX")
            };
            for (_, name) in self.commands(call, budget)?.iter().filter(|it| is_range(it.0)) {
                // Any argument of the script's own function may become a bound.
                let first_bound = if name.call == call { name.position + 2 } else { 0 };
                for &bound in syntax.list(call, Kind::Arguments).iter().skip(first_bound) {
                    if !body.is_fixed(bound, budget)? {
                        return Some(true);
                    }
                }
            }
        }
        Some(false)
    }

    /// Whether the loop, or a function that it calls, takes anything out of Redis.
    fn removes(&self, the_loop: Id, budget: &mut Budget) -> Option<bool> {
        for id in self.reach(the_loop, budget)? {
            let named = self.named_in(self.flow.syntax.subtree(id), budget)?;
            if named.iter().any(|(spec, _)| {
                matches!(CommandClass::of(spec), CommandClass::Pop | CommandClass::Remove)
            }) {
                return Some(true);
            }
        }
        Some(false)
    }

    /// Whether the loop, or a function that it calls, can end it with an error of its own.
    fn can_raise(&self, the_loop: Id, budget: &mut Budget) -> Option<bool> {
        let reached = self.reach(the_loop, budget)?.into_iter();
        let mut invocations =
            reached.flat_map(|id| self.flow.invocations_in(self.flow.syntax.subtree(id)));
        Some(
            invocations
                .any(|invocation| matches!(invocation.target, Callee::Error | Callee::Assert)),
        )
    }
}
