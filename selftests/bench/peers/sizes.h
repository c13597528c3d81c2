/* SPDX-License-Identifier: GPL-2.0 */
/* The default sizes of "cycle". */

#define CQE 16
#define QP_CAP { .max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1 }
