//! The communication management messages of the InfiniBand specification, chapter 12.

use crate::gsi::mad::{Class, DATA_SIZE, Mad, method};

pub const CLASS: Class = Class { number: 0x07, version: 2 };

/// A communication ID: one end's name for a connection.
pub type CommId = u32;

/// The message that a [`Reject`] or an [`Mra`] is about.
pub mod subject {
    pub const REQUEST: u8 = 0;
    pub const REPLY: u8 = 1;
    pub const OTHER: u8 = 2;
}

/// The status of a [`SidrReply`].
pub mod sidr_status {
    pub const SUCCESS: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
}

/// The transport of a [`Request`].
pub const RELIABLE_CONNECTION: u8 = 0;

/// The LID of a path that has none, as on Ethernet.
pub const PERMISSIVE_LID: u16 = 0xffff;

type Data = [u8; DATA_SIZE];

/// A value that takes `width` bits from bit `start` on, most significant first.
trait Field {
    const ZERO: Self;
    fn read(data: &Data, start: usize, width: usize) -> Self;
    fn write(&self, data: &mut Data, start: usize, width: usize);
}

macro_rules! integer_fields {
    ($($type:ty)*) => {$(
        impl Field for $type {
            const ZERO: Self = 0;

            fn read(data: &Data, start: usize, width: usize) -> Self {
                let bits = (start..start + width).map(|bit| data[bit / 8] >> (7 - bit % 8) & 1);
                bits.fold(0, |value, bit| value << 1 | Self::from(bit))
            }

            fn write(&self, data: &mut Data, start: usize, width: usize) {
                for (weight, bit) in (start..start + width).rev().enumerate() {
                    data[bit / 8] |= u8::from(self >> weight & 1 == 1) << (7 - bit % 8);
                }
            }
        }
    )*};
}
integer_fields!(u8 u16 u32 u64 u128);

impl<const N: usize> Field for [u8; N] {
    const ZERO: Self = [0; N];

    fn read(data: &Data, start: usize, _: usize) -> Self {
        std::array::from_fn(|index| data[start / 8 + index])
    }

    fn write(&self, data: &mut Data, start: usize, _: usize) {
        data[start / 8..][..N].copy_from_slice(self);
    }
}

/// Declares each message by its attribute ID, and each field by `[byte, bit, width]` as the
/// specification's tables do. Fields that are left out are sent as zero.
macro_rules! messages {
    ($(
        $(#[$meta:meta])*
        $name:ident = $attribute:literal {
            $([$byte:literal, $bit:literal, $width:literal] $field:ident: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Debug, PartialEq, Eq)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    Self { $($field: Field::ZERO,)* }
                }
            }

            impl From<$name> for Message {
                fn from(message: $name) -> Self {
                    Self::$name(message)
                }
            }
        )*

        /// Any CM message.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)*
        }

        impl Message {
            /// The message in a MAD of the CM's class, if its attribute is one of ours.
            pub fn parse(mad: &Mad) -> Option<Self> {
                match mad.attribute.get() {
                    $($attribute => Some(Self::$name($name {
                        $($field: Field::read(&mad.data, $byte * 8 + $bit, $width),)*
                    })),)*
                    _ => None,
                }
            }

            pub fn to_mad(&self, transaction: u64) -> Mad {
                match self {
                    $(Self::$name(message) => {
                        let mut mad = Mad::new(CLASS, method::SEND, transaction, $attribute);
                        $(message.$field.write(&mut mad.data, $byte * 8 + $bit, $width);)*
                        mad
                    })*
                }
            }
        }
    };
}

messages! {
    /// REQ: asks for a connection.
    Request = 0x0010 {
        [0, 0, 32] local_id: CommId,
        [8, 0, 64] service_id: u64,
        [16, 0, 64] guid: u64,
        [32, 0, 24] qp_number: u32,
        [35, 0, 8] responder_resources: u8,
        [39, 0, 8] initiator_depth: u8,
        [43, 0, 5] remote_response_timeout: u8,
        [43, 5, 2] transport: u8,
        [43, 7, 1] flow_control: u8,
        [44, 0, 24] starting_psn: u32,
        [47, 0, 5] local_response_timeout: u8,
        [47, 5, 3] retry_count: u8,
        [48, 0, 16] partition_key: u16,
        [50, 0, 4] mtu: u8,
        [50, 5, 3] rnr_retry_count: u8,
        [51, 0, 4] max_retries: u8,
        [51, 4, 1] srq: u8,
        [52, 0, 16] local_lid: u16,
        [54, 0, 16] remote_lid: u16,
        [56, 0, 128] local_gid: u128,
        [72, 0, 128] remote_gid: u128,
        [88, 0, 20] flow_label: u32,
        [92, 0, 8] traffic_class: u8,
        [93, 0, 8] hop_limit: u8,
        [95, 0, 5] ack_timeout: u8,
        [140, 0, 736] private_data: [u8; 92],
    }

    /// MRA: the message has arrived, and its answer will take a while.
    Mra = 0x0011 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 32] remote_id: CommId,
        [8, 0, 2] subject: u8,
        [9, 0, 5] service_timeout: u8,
    }

    /// REJ: refuses a connection, or gives up on one.
    Reject = 0x0012 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 32] remote_id: CommId,
        [8, 0, 2] subject: u8,
        [9, 0, 7] info_length: u8,
        [10, 0, 16] reason: u16,
        [12, 0, 64] info: u64,
        [84, 0, 1184] private_data: [u8; 148],
    }

    /// REP: accepts a connection.
    Reply = 0x0013 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 32] remote_id: CommId,
        [12, 0, 24] qp_number: u32,
        [20, 0, 24] starting_psn: u32,
        [24, 0, 8] responder_resources: u8,
        [25, 0, 8] initiator_depth: u8,
        [26, 0, 5] ack_delay: u8,
        [26, 7, 1] flow_control: u8,
        [27, 0, 3] rnr_retry_count: u8,
        [27, 3, 1] srq: u8,
        [28, 0, 64] guid: u64,
        [36, 0, 1568] private_data: [u8; 196],
    }

    /// RTU: the connection is ready to use.
    Ready = 0x0014 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 32] remote_id: CommId,
    }

    /// DREQ: ends a connection.
    Disconnect = 0x0015 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 32] remote_id: CommId,
        [8, 0, 24] remote_qp_number: u32,
    }

    /// DREP: confirms the end.
    DisconnectReply = 0x0016 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 32] remote_id: CommId,
    }

    /// SIDR_REQ: asks which datagram QP offers a service.
    SidrRequest = 0x0017 {
        [0, 0, 32] local_id: CommId,
        [4, 0, 16] partition_key: u16,
        [8, 0, 64] service_id: u64,
        [16, 0, 1728] private_data: [u8; 216],
    }

    /// SIDR_REP: names that QP.
    SidrReply = 0x0018 {
        [0, 0, 32] remote_id: CommId,
        [4, 0, 8] status: u8,
        [8, 0, 24] qp_number: u32,
        [12, 0, 64] service_id: u64,
        [20, 0, 32] qkey: u32,
        [96, 0, 1088] private_data: [u8; 136],
    }
}

impl Reject {
    pub fn because(reason: u16) -> Self {
        Self { reason, ..Self::default() }
    }
}

impl SidrReply {
    pub fn with_status(status: u8) -> Self {
        Self { status, ..Self::default() }
    }
}

impl Message {
    /// The sender's and the receiver's ID for the connection. One that is not known is 0.
    pub fn ids(&self) -> (CommId, CommId) {
        match self {
            Self::Request(m) => (m.local_id, 0),
            Self::SidrRequest(m) => (m.local_id, 0),
            Self::SidrReply(m) => (0, m.remote_id),
            Self::Mra(m) => (m.local_id, m.remote_id),
            Self::Reject(m) => (m.local_id, m.remote_id),
            Self::Reply(m) => (m.local_id, m.remote_id),
            Self::Ready(m) => (m.local_id, m.remote_id),
            Self::Disconnect(m) => (m.local_id, m.remote_id),
            Self::DisconnectReply(m) => (m.local_id, m.remote_id),
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn fields_that_share_a_byte_land_on_the_standards_bits() {
        let request = Message::from(Request {
            qp_number: 0x12_3456,
            responder_resources: 0x78,
            remote_response_timeout: 20,
            transport: 1,
            flow_control: 1,
            flow_label: 0xa_bcde,
            private_data: [0x55; 92],
            ..Request::default()
        });
        let mad = request.to_mad(0x0102_0304_0506_0708);

        let header = [1, 7, 2, 3, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0x10];
        assert_eq!(mad.as_bytes()[..header.len()], header);
        assert_eq!(mad.data[32..36], [0x12, 0x34, 0x56, 0x78]);
        assert_eq!(mad.data[43], 20 << 3 | 1 << 1 | 1);
        assert_eq!(mad.data[88..92], [0xab, 0xcd, 0xe0, 0]);
        assert_eq!(mad.data[140..], [0x55; 92]);
        assert_eq!(Message::parse(&mad), Some(request));
    }

    #[test]
    fn every_message_survives_the_wire_whatever_its_bytes() {
        for attribute in 0x0010..=0x0018 {
            let mut mad = Mad::new(CLASS, method::SEND, 1, attribute);
            mad.data = std::array::from_fn(|index| (index * 37 + 11) as u8);
            let message = Message::parse(&mad).unwrap();
            assert_eq!(Message::parse(&message.to_mad(1)), Some(message));
        }
    }
}
