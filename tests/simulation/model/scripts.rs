//! The model runs no Lua. It knows what each of these scripts does. None has a space, so that a
//! command can be written as one line.

use sha1::{Digest, Sha1};

use super::{Server, resp::Reply};

/// Adds `ARGV[1]` to `KEYS[1]`.
pub const COUNT: &str = "return(redis.call('incrby',KEYS[1],ARGV[1]))";

/// With `encode`, it quotes `ARGV[2]`. With `encode_keep_buffer`, it raises an error that holds it.
pub const RAISE: &str = "return(cjson[ARGV[1]](ARGV[2]))";

/// Deletes what matches `ARGV[1]`, and so is refused for some arguments only.
pub const PURGE: &str = "return(redis.call('del',unpack(redis.call('keys',ARGV[1]))))";

pub const FLUSH: &str = "redis.call('flushall')";

pub fn sha(script: &str) -> String {
    hex::encode(Sha1::digest(script))
}

/// Whether this is the script with which the proxy changes a TTL.
pub fn is_the_proxys(script: &str) -> bool {
    script.contains("'select'")
}

impl Server {
    pub(super) fn is_unknown_sha(&self, words: &[&str]) -> bool {
        matches!(words, ["EVALSHA", sha, ..] if !self.scripts.contains_key(*sha))
    }

    pub(super) fn run_script(&mut self, db: usize, words: &[&str]) -> Reply {
        let script = match (words[0], self.scripts.get(words[1])) {
            ("EVAL", _) if words[1].starts_with("--") => {
                self.manage_scripts(&["LOAD", words[1]]);
                return Reply::Nil;
            }
            ("EVAL", _) => words[1].to_owned(),
            (_, Some(script)) => script.clone(),
            (_, None) => return Reply::error("NOSCRIPT No matching script. Please use EVAL."),
        };
        match (&*script, &words[2..]) {
            (comment, _) if comment.starts_with("--") => Reply::Nil,
            (COUNT, &["1", key, step]) => self.keyspace.run(db, &["INCRBY", key, step]),
            (RAISE, ["0", "encode", text]) => Reply::Bulk(format!("\"{text}\"")),
            (RAISE, ["0", "encode_keep_buffer", text]) => {
                let error = format!("ERR user_script:1: bad argument #1 (invalid option '{text}')");
                Reply::error(if self.splits_errors { error } else { error.replace("\r\n", "  ") })
            }
            (script, &["1", key, db, name, millis]) if is_the_proxys(script) => {
                let command = [name, key, millis, "NX"];
                let length = if name == "PEXPIRE" { 4 } else { 2 };
                self.keyspace.run(db.parse().unwrap(), &command[..length])
            }
            _ => panic!("the model lacks {words:?}"),
        }
    }

    pub(super) fn manage_scripts(&mut self, words: &[&str]) -> Reply {
        match *words {
            ["LOAD", script] => {
                self.scripts.insert(sha(script), script.into());
                Reply::Bulk(sha(script))
            }
            ["EXISTS", ref shas @ ..] => {
                let exists = |sha: &&str| Reply::Integer(self.scripts.contains_key(*sha).into());
                Reply::Array(shas.iter().map(exists).collect())
            }
            ["SHOW", sha] => match self.scripts.get(sha) {
                Some(script) => Reply::bulk(script),
                None => Reply::error("NOSCRIPT No matching script."),
            },
            _ => panic!("the model lacks SCRIPT {words:?}"),
        }
    }
}
