//! What a command does with the elements of a collection, or with the keys of a database.

use super::Spec;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Elements {
    None,
    Adds,
    Removes,
    /// Removes elements and returns them.
    Pops,
    /// Returns the number of elements.
    Counts,
    ReadsSome,
    ReadsAll,
    /// Reads the next part, from a cursor.
    Scans,
}

impl Spec {
    pub fn elements(&self) -> Elements {
        match self.name {
            "LPUSH" | "RPUSH" | "LPUSHX" | "RPUSHX" | "LINSERT" | "SADD" | "ZADD" | "ZINCRBY"
            | "GEOADD" | "HSET" | "HMSET" | "HSETNX" | "HINCRBY" | "HINCRBYFLOAT" | "XADD" => {
                Elements::Adds
            }
            "LREM" | "LTRIM" | "SREM" | "SMOVE" | "HDEL" | "HGETDEL" | "ZREM"
            | "ZREMRANGEBYLEX" | "ZREMRANGEBYRANK" | "ZREMRANGEBYSCORE" | "XDEL" | "XDELEX"
            | "XACKDEL" | "XTRIM" | "ARDEL" | "ARDELRANGE" | "VREM" => Elements::Removes,
            "LPOP" | "RPOP" | "LMPOP" | "LMOVE" | "RPOPLPUSH" | "SPOP" | "ZPOPMIN" | "ZPOPMAX"
            | "ZMPOP" | "BLPOP" | "BRPOP" | "BLMPOP" | "BLMOVE" | "BRPOPLPUSH" | "BZPOPMIN"
            | "BZPOPMAX" | "BZMPOP" | "LMOVEM" | "BLMOVEM" => Elements::Pops,
            "LLEN" | "SCARD" | "ZCARD" | "HLEN" | "XLEN" | "DBSIZE" => Elements::Counts,
            "EXISTS" | "RANDOMKEY" | "LINDEX" | "LRANGE" | "SRANDMEMBER" | "HRANDFIELD"
            | "XRANGE" | "XREVRANGE" | "ZCOUNT" | "ZRANDMEMBER" | "ZRANGE" | "ZREVRANGE"
            | "ZRANGEBYSCORE" | "ZREVRANGEBYSCORE" | "ZRANGEBYLEX" | "ZREVRANGEBYLEX" => {
                Elements::ReadsSome
            }
            "KEYS" | "SMEMBERS" | "SUNION" | "SINTER" | "SDIFF" | "HGETALL" | "HKEYS" | "HVALS" => {
                Elements::ReadsAll
            }
            "SCAN" | "SSCAN" | "HSCAN" | "ZSCAN" => Elements::Scans,
            _ => Elements::None,
        }
    }
}
