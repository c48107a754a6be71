//! The syntax tree as a flat list, so that no later stage has to recurse.

use std::ops::{ControlFlow, Range};

use tree_sitter::{ParseOptions, ParseState, Parser, TreeCursor};

use super::budget::Budget;
use super::text;

/// A node's place in the list. A node comes before its descendants, which follow without a gap.
pub type Id = usize;

pub const ROOT: Id = 0;

pub struct Syntax<'a> {
    source: &'a [u8],
    nodes: Vec<SyntaxNode>,
    /// The children of all nodes, each node's side by side.
    children: Vec<Id>,
    /// Every node, children before their parent.
    pub bottom_up: Vec<Id>,
    pub has_error: bool,
}

/// Its numbers have 32 bits, since dense code has a node for each byte.
struct SyntaxNode {
    kind: Kind,
    parent: u32,
    /// A range of [`Syntax::children`].
    children: Range<u32>,
    /// One past the last descendant.
    end: u32,
    /// The function whose code this is, or [`ROOT`].
    owner: u32,
    line: u32,
    span: Range<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Block,
    /// `local`, around either [`Kind::Targets`] or a whole [`Kind::Assign`].
    Local,
    Assign,
    Targets,
    Expressions,
    /// Its first child is its name, if it has one.
    Function,
    LocalFunction,
    Parameters,
    Call,
    Arguments,
    /// `t[k]` and `t.k`.
    Index,
    /// `t:k`.
    Method,
    Name,
    /// A name that stands for a string: the `k` of `t.k`, `t:k` and `{k = v}`.
    Label,
    Table,
    /// A field of a table, with the index that it gets if it has no key.
    Field(u32),
    Parentheses,
    Operation(Operator),
    Nil,
    Bool(bool),
    Number,
    String,
    Vararg,
    While,
    Repeat,
    For,
    NumericClause,
    GenericClause,
    If,
    ElseIf,
    Else,
    Break,
    Return,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    And,
    Or,
    Not,
    Length,
    Concat,
    Add,
    /// With one operand, negation.
    Subtract,
    Multiply,
    Divide,
    Power,
    Compare(Comparison),
    Other,
}

/// A comparison. Each field says whether it is true when the left side has that order to the right.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
}

impl<'a> Syntax<'a> {
    pub fn parse(source: &'a [u8], budget: &mut Budget) -> Option<Self> {
        budget.begin_stage();
        let masked = text::mask(source, budget)?;
        let Some(tree) = parse_masked(&masked, budget) else {
            budget.give_up("the parser gave up on it");
            return None;
        };
        let has_error = tree.root_node().has_error();
        if has_error {
            budget.give_up("it has a syntax error");
        }
        // Growing the lists step by step would leave their earlier copies resident.
        let most = tree.root_node().descendant_count();
        let (children, bottom_up) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let mut syntax =
            Self { source, nodes: Vec::with_capacity(most), children, bottom_up, has_error };
        syntax.flatten(tree.walk(), budget)?;
        Some(syntax)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn line(&self, id: Id) -> u32 {
        self.nodes[id].line
    }

    pub fn kind(&self, id: Id) -> Kind {
        self.nodes[id].kind
    }

    pub fn parent(&self, id: Id) -> Id {
        self.nodes[id].parent as Id
    }

    pub fn owner(&self, id: Id) -> Id {
        self.nodes[id].owner as Id
    }

    pub fn children(&self, id: Id) -> &[Id] {
        &self.children[widen(&self.nodes[id].children)]
    }

    /// The children of the first child of the given kind.
    pub fn list(&self, id: Id, kind: Kind) -> &[Id] {
        let list = self.children(id).iter().find(|child| self.kind(**child) == kind);
        list.map_or(&[], |list| self.children(*list))
    }

    /// The node and its descendants.
    pub fn subtree(&self, id: Id) -> Range<Id> {
        id..self.nodes[id].end as Id
    }

    pub fn text(&self, id: Id) -> &'a [u8] {
        self.source.get(self.span(id)).unwrap_or_default()
    }

    pub fn is_literal(&self, id: Id) -> bool {
        matches!(self.kind(id), Kind::Nil | Kind::Bool(_) | Kind::Number | Kind::String)
    }

    pub fn is_function(&self, id: Id) -> bool {
        matches!(self.kind(id), Kind::Function | Kind::LocalFunction)
    }

    /// The name of a function that is declared by a statement.
    pub fn function_name(&self, function: Id) -> Option<Id> {
        self.children(function).first().copied().filter(|id| self.kind(*id) != Kind::Parameters)
    }

    /// Whether the expression can give more than one value.
    pub fn is_multiple(&self, id: Id) -> bool {
        matches!(self.kind(id), Kind::Call | Kind::Vararg)
    }

    fn flatten(&mut self, mut cursor: TreeCursor, budget: &mut Budget) -> Option<()> {
        let mut open = ROOT;
        loop {
            budget.spend(1)?;
            let node = cursor.node();
            if node.is_named() || self.nodes.is_empty() {
                open = self.push(&cursor, open);
                if self.kind(open) != Kind::String && cursor.goto_first_child() {
                    continue;
                }
                open = self.close(open);
            } else if self.kind(open) == Kind::Operation(Operator::Other) {
                self.nodes[open].kind = Kind::Operation(operator(node.kind()));
            }
            while !cursor.goto_next_sibling() {
                if !cursor.goto_parent() {
                    return Some(());
                }
                open = self.close(open);
            }
        }
    }

    fn push(&mut self, cursor: &TreeCursor, parent: Id) -> Id {
        let id = self.nodes.len();
        let span = cursor.node().byte_range();
        let mut kind = kind(cursor.node());
        let (mut owner, mut line) = (ROOT, 1);
        let mut counted = 0;
        if let Some(previous) = self.nodes.last() {
            (line, counted) = (previous.line, previous.span.start as usize);
            if kind == Kind::Name && self.is_label(cursor, parent) {
                kind = Kind::Label;
            }
            let inside = self.is_function(parent) && matches!(kind, Kind::Parameters | Kind::Block);
            owner = if inside { parent } else { self.owner(parent) };
        }
        let skipped = self.source.get(counted..span.start).unwrap_or_default();
        line += memchr::memchr_iter(b'\n', skipped).count() as u32;
        self.nodes.push(SyntaxNode {
            kind,
            parent: parent as u32,
            children: 0..0,
            end: id as u32 + 1,
            owner: owner as u32,
            line,
            span: span.start as u32..span.end as u32,
        });
        id
    }

    fn is_label(&self, cursor: &TreeCursor, parent: Id) -> bool {
        let (span, is_first_child) = (self.span(parent), self.nodes.len() == parent + 1);
        match self.kind(parent) {
            Kind::Method => !is_first_child,
            // A bracketed key ends before its parent does.
            Kind::Index => !is_first_child && cursor.node().end_byte() == span.end,
            Kind::Field(_) => {
                cursor.node().start_byte() == span.start && cursor.field_name() == Some("name")
            }
            _ => false,
        }
    }

    /// Finishes a node and returns its parent.
    fn close(&mut self, id: Id) -> Id {
        let (end, first) = (self.nodes.len(), self.children.len());
        let (mut child, mut index) = (id + 1, 0);
        while child < end {
            self.children.push(child);
            if let Kind::Field(_) = self.kind(child) {
                index += u32::from(self.children(child).len() == 1);
                self.nodes[child].kind = Kind::Field(index);
            }
            child = self.subtree(child).end;
        }
        self.nodes[id].end = end as u32;
        self.nodes[id].children = first as u32..self.children.len() as u32;
        self.bottom_up.push(id);
        self.parent(id)
    }

    fn span(&self, id: Id) -> Range<usize> {
        widen(&self.nodes[id].span)
    }
}

fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl Comparison {
    pub fn holds(self, left: f64, right: f64) -> bool {
        (self.less && left < right)
            || (self.equal && left == right)
            || (self.greater && left > right)
    }

    pub fn negated(self) -> Self {
        Self { less: !self.less, equal: !self.equal, greater: !self.greater }
    }

    /// The same comparison with its sides exchanged.
    pub fn mirrored(self) -> Self {
        Self { less: self.greater, greater: self.less, ..self }
    }

    pub fn is_equality(self) -> bool {
        self.less == self.greater
    }
}

fn parse_masked(masked: &[u8], budget: &mut Budget) -> Option<tree_sitter::Tree> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_lua::LANGUAGE.into()).ok()?;
    let mut progress =
        |_: &ParseState| budget.poll().map_or(ControlFlow::Break(()), ControlFlow::Continue);
    parser.parse_with_options(
        &mut |at, _| masked.get(at..).unwrap_or_default(),
        None,
        Some(ParseOptions::new().progress_callback(&mut progress)),
    )
}

fn kind(node: tree_sitter::Node) -> Kind {
    match node.kind() {
        "identifier" => Kind::Name,
        "block" => Kind::Block,
        "variable_declaration" => Kind::Local,
        "assignment_statement" => Kind::Assign,
        "variable_list" => Kind::Targets,
        "expression_list" => Kind::Expressions,
        "function_declaration" if node.child(0).is_some_and(|word| word.kind() == "local") => {
            Kind::LocalFunction
        }
        "function_declaration" | "function_definition" => Kind::Function,
        "parameters" => Kind::Parameters,
        "function_call" => Kind::Call,
        "arguments" => Kind::Arguments,
        "dot_index_expression" | "bracket_index_expression" => Kind::Index,
        "method_index_expression" => Kind::Method,
        "table_constructor" => Kind::Table,
        "field" => Kind::Field(0),
        "parenthesized_expression" => Kind::Parentheses,
        "binary_expression" | "unary_expression" => Kind::Operation(Operator::Other),
        "nil" => Kind::Nil,
        "true" => Kind::Bool(true),
        "false" => Kind::Bool(false),
        "number" => Kind::Number,
        "string" => Kind::String,
        "vararg_expression" => Kind::Vararg,
        "while_statement" => Kind::While,
        "repeat_statement" => Kind::Repeat,
        "for_statement" => Kind::For,
        "for_numeric_clause" => Kind::NumericClause,
        "for_generic_clause" => Kind::GenericClause,
        "if_statement" => Kind::If,
        "elseif_statement" => Kind::ElseIf,
        "else_statement" => Kind::Else,
        "break_statement" => Kind::Break,
        "return_statement" => Kind::Return,
        _ => Kind::Other,
    }
}

fn operator(token: &str) -> Operator {
    let compare = |less, equal, greater| Operator::Compare(Comparison { less, equal, greater });
    match token {
        "and" => Operator::And,
        "or" => Operator::Or,
        "not" => Operator::Not,
        "#" => Operator::Length,
        ".." => Operator::Concat,
        "+" => Operator::Add,
        "-" => Operator::Subtract,
        "*" => Operator::Multiply,
        "/" => Operator::Divide,
        "^" => Operator::Power,
        "==" => compare(false, true, false),
        "~=" => compare(true, false, true),
        "<" => compare(true, false, false),
        "<=" => compare(true, true, false),
        ">" => compare(false, false, true),
        ">=" => compare(false, true, true),
        _ => Operator::Other,
    }
}
