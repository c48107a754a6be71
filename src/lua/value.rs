//! What an expression can hold, as far as the source tells.

use std::rc::Rc;

use foldhash::HashMap;

use super::syntax::{Id, Operator};

/// The most pairs of strings that one `..` joins. Without it, `s = s .. 'x'` would never finish.
const MAX_JOINS: usize = 16;
const MAX_JOINED_LEN: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Value {
    Unknown,
    /// Stands for the values that did not fit in a set.
    Overflow,
    Nil,
    Bool(bool),
    /// The bits of an `f64`.
    Number(u64),
    /// An index into [`Texts`].
    Text(usize),
    /// `ARGV[n]`.
    Argv(usize),
    /// `ARGV[i]` for an index that is not constant.
    AnyArgv,
    /// The text that this `..` makes, where that is not constant.
    Joined(Id),
    /// `KEYS[n]`.
    Key(usize),
    /// `KEYS[i]` for an index that is not constant.
    AnyKey,
    Table(Id),
    Function(Id),
    Builtin(Builtin),
    /// A part of the reply that this call gets from Redis.
    Reply(Id, Part),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Whole,
    /// The first element, which for SCAN is the cursor.
    Head,
    Element,
    Length,
}

/// The tables and functions of Redis's Lua that matter here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Builtin {
    Globals,
    Argv,
    Keys,
    Redis,
    Strings,
    Tables,
    Math,
    RedisCall,
    Register,
    Pcall,
    Xpcall,
    Load,
    Error,
    Assert,
    Unpack,
    Pairs,
    Next,
    RawGet,
    Insert,
    Remove,
    ToNumber,
    ToString,
    Lower,
    Upper,
    Reverse,
}

/// Each distinct string, once.
#[derive(Default)]
pub struct Texts {
    list: Vec<Rc<[u8]>>,
    index: HashMap<Rc<[u8]>, usize>,
    /// Bytes handled since the budget was last charged.
    pub handled: usize,
}

impl Value {
    pub fn number(number: f64) -> Self {
        Self::Number(number.to_bits())
    }

    pub fn as_number(self) -> Option<f64> {
        match self {
            Self::Number(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    /// The value as a position in a list, counted from 1.
    pub fn as_position(self) -> Option<usize> {
        self.as_number().filter(|n| (1.0..1e9).contains(n) && n.fract() == 0.0).map(|n| n as usize)
    }

    pub fn is_constant(self) -> bool {
        matches!(self, Self::Nil | Self::Bool(_) | Self::Number(_) | Self::Text(_))
    }

    pub fn is_falsy(self) -> bool {
        matches!(self, Self::Nil | Self::Bool(false))
    }
}

impl Builtin {
    /// The field of that name, if this is a table that has it.
    pub fn member(self, name: &[u8]) -> Option<Value> {
        Some(Value::Builtin(match (self, name) {
            (Self::Globals, b"_G") => Self::Globals,
            (Self::Globals, b"ARGV") => Self::Argv,
            (Self::Globals, b"KEYS") => Self::Keys,
            (Self::Globals, b"redis" | b"server") => Self::Redis,
            (Self::Globals, b"string") => Self::Strings,
            (Self::Globals, b"table") => Self::Tables,
            (Self::Globals, b"math") => Self::Math,
            (Self::Globals, b"pcall") => Self::Pcall,
            (Self::Globals, b"xpcall") => Self::Xpcall,
            (Self::Globals, b"load" | b"loadstring") => Self::Load,
            (Self::Globals, b"error") => Self::Error,
            (Self::Globals, b"assert") => Self::Assert,
            (Self::Globals | Self::Tables, b"unpack") => Self::Unpack,
            (Self::Globals, b"pairs" | b"ipairs") => Self::Pairs,
            (Self::Globals, b"next") => Self::Next,
            (Self::Globals, b"rawget") => Self::RawGet,
            (Self::Globals, b"tonumber") => Self::ToNumber,
            (Self::Globals, b"tostring") => Self::ToString,
            (Self::Redis, b"call" | b"pcall") => Self::RedisCall,
            (Self::Redis, b"register_function") => Self::Register,
            (Self::Strings, b"lower") => Self::Lower,
            (Self::Strings, b"upper") => Self::Upper,
            (Self::Strings, b"reverse") => Self::Reverse,
            (Self::Tables, b"insert") => Self::Insert,
            (Self::Tables, b"remove") => Self::Remove,
            (Self::Math, b"huge") => return Some(Value::number(f64::INFINITY)),
            _ => return None,
        }))
    }
}

impl Texts {
    pub fn intern(&mut self, text: &[u8]) -> Value {
        self.handled += text.len();
        Value::Text(self.index.get(text).copied().unwrap_or_else(|| {
            let text = Rc::<[u8]>::from(text);
            self.index.insert(text.clone(), self.list.len());
            self.list.push(text);
            self.list.len() - 1
        }))
    }

    pub fn find(&self, text: &[u8]) -> Option<Value> {
        self.index.get(text).copied().map(Value::Text)
    }

    pub fn get(&self, value: Value) -> Option<&[u8]> {
        match value {
            Value::Text(index) => Some(&self.list[index]),
            _ => None,
        }
    }

    /// What one of the string and number functions makes of a value.
    pub fn convert(&mut self, function: Builtin, value: Value) -> Value {
        match (function, self.get(value).filter(|text| text.len() <= MAX_JOINED_LEN)) {
            (Builtin::Lower, Some(text)) => self.intern(&text.to_ascii_lowercase()),
            (Builtin::Upper, Some(text)) => self.intern(&text.to_ascii_uppercase()),
            (Builtin::Reverse, Some(text)) => {
                self.intern(&text.iter().rev().copied().collect::<Vec<_>>())
            }
            (Builtin::Reverse, None) => Value::Unknown,
            (Builtin::ToNumber, Some(text)) => {
                super::text::number(text).map_or(Value::Nil, Value::number)
            }
            _ => value,
        }
    }

    fn join(&mut self, left: Value, right: Value) -> Value {
        match (self.get(left), self.get(right)) {
            (Some(left), Some(right)) if left.len() + right.len() <= MAX_JOINED_LEN => {
                self.intern(&[left, right].concat())
            }
            _ => Value::Unknown,
        }
    }
}

pub fn unary(operator: Operator, operand: Value) -> Value {
    match (operator, operand) {
        (Operator::Not, _) if operand.is_constant() => Value::Bool(operand.is_falsy()),
        (Operator::Length, Value::Reply(call, _)) => Value::Reply(call, Part::Length),
        (Operator::Subtract, Value::Number(bits)) => Value::number(-f64::from_bits(bits)),
        _ => Value::Unknown,
    }
}

pub fn binary(
    operator: Operator,
    left: &[Value],
    right: &[Value],
    texts: &mut Texts,
) -> Vec<Value> {
    match (operator, left, right) {
        (Operator::And, [left], _) if left.is_constant() && !left.is_falsy() => right.to_vec(),
        (Operator::And, ..) => [&[Value::Bool(false)], right].concat(),
        (Operator::Or, ..) => {
            left.iter().filter(|value| !value.is_falsy()).chain(right).copied().collect()
        }
        (_, [], _) | (_, _, []) => Vec::new(),
        (Operator::Concat, ..) if left.len() * right.len() <= MAX_JOINS => {
            let pairs = left.iter().flat_map(|left| right.iter().map(move |right| (*left, *right)));
            pairs.map(|(left, right)| texts.join(left, right)).collect()
        }
        (_, [left], [right]) => vec![fold(operator, *left, *right).unwrap_or(Value::Unknown)],
        _ => vec![Value::Unknown],
    }
}

fn fold(operator: Operator, left: Value, right: Value) -> Option<Value> {
    let (left, right) = (left.as_number()?, right.as_number()?);
    Some(match operator {
        Operator::Add => Value::number(left + right),
        Operator::Subtract => Value::number(left - right),
        Operator::Multiply => Value::number(left * right),
        Operator::Divide => Value::number(left / right),
        Operator::Power => Value::number(left.powf(right)),
        Operator::Compare(comparison) => Value::Bool(comparison.holds(left, right)),
        _ => return None,
    })
}
