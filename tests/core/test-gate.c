/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gate, by example and against a model. */
#include "speculation/core/gate/gate.h"

typedef struct Item {
    GateItem gate;
    int number;
} Item;

typedef struct Channel {
    GateChannel gate;
    GArray *released;
    GArray *discarded;
    bool busy;
    int echoes; /* items that a release itself produces */
} Channel;

static Gate gate;

static void hold(Channel *channel, int number, Marks marks)
{
    Item *item = g_new0(Item, 1);

    item->number = number;
    item->gate.bytes = 10;
    item->gate.depends_on = marks;
    gate_hold(&gate, &channel->gate, &item->gate);
}

static bool release(GateChannel *gate_channel, GateItem *item)
{
    Channel *channel = (Channel *)gate_channel;

    g_assert_true(marks_cover(gate.committed, item->depends_on));
    if (channel->busy) {
        return false;
    }
    if (channel->echoes) {
        g_assert_false(gate_is_open(&gate, gate_channel, (Marks){ 0 }));
        hold(channel, 100 + channel->echoes--, (Marks){ 0 });
    }
    g_array_append_val(channel->released, ((Item *)item)->number);
    g_free(item);
    return true;
}

static void discard(GateChannel *channel, GateItem *item)
{
    g_array_append_val(((Channel *)channel)->discarded, ((Item *)item)->number);
    g_free(item);
}

static void channel_init(Channel *channel)
{
    static const GateChannelOps ops = { release, discard };

    *channel = (Channel){
        .released = g_array_new(false, false, sizeof(int)),
        .discarded = g_array_new(false, false, sizeof(int)),
    };
    gate_channel_init(&channel->gate, &ops);
}

static void channel_destroy(Channel *channel)
{
    gate_channel_remove(&gate, &channel->gate);
    g_array_free(channel->released, true);
    g_array_free(channel->discarded, true);
}

static void gate_finish(void)
{
    g_assert_cmpuint(gate.items, ==, 0);
    g_assert_cmpuint(gate.bytes, ==, 0);
    g_assert_cmpuint(gate.active.length, ==, 0);
    gate = (Gate){ 0 };
}

static Marks marks(uint64_t explicit, uint64_t disk)
{
    return (Marks){ .of = { [MARK_EXPLICIT] = explicit, [MARK_DISK] = disk } };
}

#define ASSERT_NUMBERS(array, ...)                                           \
    do {                                                                     \
        const int expected[] = { __VA_ARGS__ };                              \
        g_assert_cmpmem((array)->data, (array)->len * sizeof(int), expected, \
                        sizeof(expected));                                   \
    } while (0)

static void test_output_waits_for_every_source(void)
{
    Channel channel;

    channel_init(&channel);
    hold(&channel, 1, marks(1, 5));
    gate_advance(&gate, marks(1, 4));
    gate_advance(&gate, marks(0, 4));
    g_assert_cmpuint(channel.released->len, ==, 0);
    gate_advance(&gate, marks(0, 5));
    ASSERT_NUMBERS(channel.released, 1);
    channel_destroy(&channel);
    gate_finish();
}

static void test_nothing_overtakes_within_a_channel(void)
{
    Channel channel, other;

    channel_init(&channel);
    channel_init(&other);
    hold(&channel, 1, marks(0, 1));
    g_assert_false(gate_is_open(&gate, &channel.gate, marks(0, 0)));
    hold(&channel, 2, marks(0, 0));
    hold(&other, 3, marks(0, 0));
    g_assert_cmpuint(channel.released->len, ==, 0);
    ASSERT_NUMBERS(other.released, 3);

    channel.echoes = 1;
    gate_advance(&gate, marks(0, 1));
    ASSERT_NUMBERS(channel.released, 1, 2, 101);
    g_assert_true(gate_is_open(&gate, &channel.gate, marks(0, 1)));
    channel_destroy(&channel);
    channel_destroy(&other);
    gate_finish();
}

static void test_failure_discards_the_newest_first(void)
{
    Channel channel;

    channel_init(&channel);
    hold(&channel, 1, marks(1, 0));
    hold(&channel, 2, marks(2, 0));
    hold(&channel, 3, marks(3, 0));
    hold(&channel, 4, marks(2, 0)); /* after 3 has committed */
    gate_grow(&gate, &channel.gate, gate_newest(&channel.gate), 7);
    g_assert_cmpuint(gate.bytes, ==, 47);
    gate_discard(&gate, MARK_EXPLICIT, 2);
    ASSERT_NUMBERS(channel.discarded, 4, 3, 2);
    gate_advance(&gate, marks(3, 0));
    ASSERT_NUMBERS(channel.released, 1);
    channel_destroy(&channel);
    gate_finish();
}

enum {
    CHANNELS = 3,
    STEPS = 2000
};

/* The model knows of no marks for speculations, only of who was open. */
typedef struct Produced {
    int channel;
    uint64_t inside; /* a bit for each speculation that was open, by depth */
    uint64_t flush;
    bool undone;
} Produced;

typedef struct Model {
    Produced produced[STEPS];
    int count;
    uint64_t open[64]; /* ids by depth; 0 where one has committed */
    int depth;
    uint64_t last_id, flushed, durable;
} Model;

static uint64_t model_open_bits(const Model *model)
{
    uint64_t bits = 0;

    for (int level = 0; level < model->depth; level++) {
        bits |= (uint64_t)(model->open[level] != 0) << level;
    }
    return bits;
}

static void model_resolve(Model *model, int level, bool fail)
{
    uint64_t bit = (uint64_t)1 << level;

    for (int i = 0; i < model->count; i++) {
        model->produced[i].undone |= fail && (model->produced[i].inside & bit);
        model->produced[i].inside &= fail ? bit - 1 : ~bit;
    }
    if (fail) {
        gate_discard(&gate, MARK_EXPLICIT, model->open[level]);
        model->depth = level;
    }
    model->open[level] = 0;
    while (model->depth && !model->open[model->depth - 1]) {
        model->depth--;
    }
}

static void model_advance(const Model *model)
{
    uint64_t bits = model_open_bits(model);
    uint64_t committed =
        bits ? model->open[__builtin_ctzll(bits)] - 1 : model->last_id;

    gate_advance(&gate, marks(committed, model->durable));
}

/* Exactly the safe prefix has left; a busy receiver may have got less. */
static void model_check(const Model *model, const Channel *channel, int index)
{
    guint left = 0;

    for (int i = 0; i < model->count; i++) {
        const Produced *item = &model->produced[i];

        if (item->channel != index || item->undone) {
            continue;
        }
        if (item->inside || item->flush > model->durable ||
            (channel->busy && left == channel->released->len)) {
            break;
        }
        g_assert_cmpuint(left, <, channel->released->len);
        g_assert_cmpint(g_array_index(channel->released, int, left), ==, i);
        left++;
    }
    g_assert_cmpuint(left, ==, channel->released->len);
}

static void model_step(Model *model, Channel *channels, GRand *rand)
{
    int index = g_rand_int_range(rand, 0, CHANNELS);
    int level = g_rand_int_range(rand, 0, MAX(model->depth, 1));

    switch (g_rand_int_range(rand, 0, 10)) {
    case 0:
    case 1:
        if (model->depth < 64) {
            model->open[model->depth++] = ++model->last_id;
        }
        break;
    case 2:
    case 3:
        if (model->depth && model->open[level]) {
            model_resolve(model, level, g_rand_boolean(rand));
        }
        break;
    case 4:
        model->flushed++;
        break;
    case 5:
        model->durable = model->flushed;
        break;
    case 6:
        channels[index].busy = !channels[index].busy;
        break;
    default:
        model->produced[model->count] = (Produced){
            .channel = index,
            .inside = model_open_bits(model),
            .flush = model->flushed,
        };
        hold(&channels[index], model->count++,
             marks(model->depth ? model->open[model->depth - 1] : 0,
                   model->flushed));
    }
    model_advance(model);
}

static void test_random_histories_match_the_model(void)
{
    guint released = 0, discarded = 0;

    for (int seed = 1; seed <= 20; seed++) {
        g_autoptr(GRand) rand = g_rand_new_with_seed(seed);
        g_autofree Model *model = g_new0(Model, 1);
        Channel channels[CHANNELS];

        for (int i = 0; i < CHANNELS; i++) {
            channel_init(&channels[i]);
        }
        for (int step = 0; step < STEPS; step++) {
            model_step(model, channels, rand);
            for (int i = 0; i < CHANNELS; i++) {
                model_check(model, &channels[i], i);
            }
        }
        for (int i = 0; i < CHANNELS; i++) {
            released += channels[i].released->len;
            discarded += channels[i].discarded->len;
            channel_destroy(&channels[i]);
        }
        gate_finish();
    }
    g_assert_cmpuint(released, >, 1000);
    g_assert_cmpuint(discarded, >, 1000);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/gate/every-source", test_output_waits_for_every_source);
    g_test_add_func("/gate/order", test_nothing_overtakes_within_a_channel);
    g_test_add_func("/gate/discard", test_failure_discards_the_newest_first);
    g_test_add_func("/gate/model", test_random_histories_match_the_model);
    return g_test_run();
}
