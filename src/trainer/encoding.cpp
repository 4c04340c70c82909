#include "trainer/encoding.h"

#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/listing.h"
#include "group/on_rank.h"
#include "trainer/csv.h"

namespace covey::trainer {
namespace {

// `read(index, sample)` supplies each of `indices`.
template <class Read>
Scaling measure(const Group& holders, std::span<const std::int64_t> indices, std::size_t width, std::size_t parts,
                Read read) {
  std::vector<float> sample(width);
  std::vector<float> origin(width);  // Summing differences from the first sample avoids cancellation.
  read(indices[0], origin.data());
  holders.broadcast(origin);
  std::vector<double> sums(parts);
  std::vector<double> squares(parts);
  const std::size_t run = width / parts;
  for (const std::int64_t index : indices) {
    read(index, sample.data());
    for (std::size_t element = 0; element < width; ++element) {
      const std::size_t part = element / run;
      const double value = static_cast<double>(sample[element]) - origin[part * run];
      sums[part] += value;
      squares[part] += value * value;
    }
  }
  Scaling scaling{{}, {}};
  auto count = static_cast<double>(indices.size() * run);
  for (const std::span<double> totals : {std::span(&count, 1), std::span(sums), std::span(squares)})
    holders.all_reduce(totals);
  for (std::size_t part = 0; part < parts; ++part) {
    const double mean = sums[part] / count;
    const auto deviation = static_cast<float>(std::sqrt(std::max(0.0, squares[part] / count - mean * mean)));
    scaling.mean.push_back(static_cast<float>(mean + origin[part * run]));
    scaling.scale.push_back(deviation > 0 ? deviation : 1);
  }
  return scaling;
}

// Returns a canonical label, which is the same for Oak and OAK, and for 1, 1.0 and 01.
std::string without_spelling(const std::string& label) {
  const auto number = parse_decimal(label);
  return number ? label_for(*number) : lower(label);
}

// Returns the labels of all workers that hold data, sorted by numeric value and then alphabetically.
std::vector<std::string> sorted_labels(const Group& holders, const Dataset& data) {
  Writer own;
  for (const Split* split : {&data.train, &data.test}) {
    for (const std::string& label : std::set(split->samples->labels.begin(), split->samples->labels.end()))
      own.put_text(label);
  }
  std::set<std::tuple<double, std::string, std::string>> found;
  for (int rank = 0; rank < holders.size(); ++rank) {
    const std::string labels = on_rank(holders, rank, [&] { return own.bytes(); });
    for (Reader reader(labels); !reader.rest().empty();) {
      const std::string label = reader.get_text();
      const double value = parse_decimal(label).value_or(0);
      found.emplace(std::isnan(value) ? 0 : value, without_spelling(label), label);
    }
  }
  std::vector<std::string> labels;
  labels.reserve(found.size());
  for (const auto& entry : found) labels.push_back(std::get<2>(entry));
  return labels;
}

struct Classes {
  std::vector<std::string> names;
  std::map<std::string, float> numbers;  ///< By label.
};

// Labels that are output numbers stay so, and any others take the outputs in sorted order. Spellings of one label are
// one class, unless the outputs suffice to tell them all apart, as for the letters a and A.
Classes assign_classes(const std::vector<std::string>& labels, std::int64_t outputs) {
  const auto as_output = [](const std::string& label) {
    return parse_number<std::int64_t>(without_spelling(label)).value_or(-1);
  };
  const bool are_outputs =
      std::ranges::all_of(labels, [&](auto& label) { return as_output(label) >= 0 && as_output(label) < outputs; });
  const bool are_floats =
      std::ranges::all_of(labels, [](auto& label) { return is_whole_float(label) || number_in_label(label); });
  const bool are_distinct = std::ssize(labels) == outputs && !are_floats;
  Classes classes;
  if (are_outputs && !are_distinct) {
    for (std::int64_t output = 0; output < outputs; ++output) classes.names.push_back(std::to_string(output));
    for (const std::string& label : labels) {
      classes.numbers[label] = static_cast<float>(as_output(label));
      if (is_code(label)) classes.names[as_output(label)] = label;
    }
    return classes;
  }
  for (const std::string& label : labels) {
    if (are_distinct || classes.names.empty() || without_spelling(classes.names.back()) != without_spelling(label))
      classes.names.push_back(are_floats ? without_spelling(label) : label);
    classes.numbers[label] = static_cast<float>(classes.names.size() - 1);
  }
  return classes;
}

void encode_classes(const Group& holders, Dataset& data, const Layer& last, std::int64_t outputs) {
  const auto [names, numbers] = assign_classes(sorted_labels(holders, data), outputs);
  if (std::ssize(names) != outputs || outputs == 1) {
    constexpr std::size_t kListed = 12;
    fail(last.place, ": it has ", counted(outputs, "output"), ", but classification needs one for each of the ",
         names.size(), " classes in the data: ", some_of(names, kListed),
         names.size() > kListed ? "; for numbers, set model.task = \"regression\"" : "");
  }
  data.encoding.classes = names;
  for (Split* split : {&data.train, &data.test}) {
    for (const std::string& label : split->samples->labels) split->targets.push_back(numbers.at(label));
  }
}

void encode_values(const Group& holders, Dataset& data, const Layer& last, std::int64_t outputs, bool standardize) {
  for (Split* split : {&data.train, &data.test}) {
    split->targets = split->samples->values;
    if (const auto width = std::ssize(split->targets) / split->samples->inputs.samples; width != outputs) {
      fail(last.place, ": it has ", counted(outputs, "output"), ", but ", split->samples->file, " has ",
           counted(width, "target"), " for each sample");
    }
  }
  if (!standardize) return;
  data.encoding.targets = measure(holders, data.train.indices, outputs, outputs, [&](std::int64_t index, float* to) {
    std::copy_n(&data.train.targets[index * outputs], outputs, to);
  });
  for (Split* split : {&data.train, &data.test}) {
    for (std::size_t at = 0; at < split->targets.size(); at += outputs)
      data.encoding.targets.apply(std::span(split->targets).subspan(at, outputs));
  }
}

Split whole(Samples samples) {
  Split split{.indices = std::vector<std::int64_t>(samples.inputs.samples)};
  std::iota(split.indices.begin(), split.indices.end(), 0);
  split.samples = std::make_shared<const Samples>(std::move(samples));
  return split;
}

// Holds out the same samples whatever the job's seed is, so that runs can be compared.
Split hold_out(Split& train, double fraction) {
  if (const auto& keys = train.samples->keys; !keys.empty()) {  // Keys make the choice independent of where they lie.
    Split test{.samples = train.samples};
    const auto is_held = [&](std::int64_t index) {
      return static_cast<double>(mix(1, keys[index]) % 10000) < 10000 * fraction;
    };
    std::ranges::copy_if(train.indices, std::back_inserter(test.indices), is_held);
    std::erase_if(train.indices, is_held);
    if (train.indices.empty()) fail(train.samples->file, " has no rows left for training on this worker's node");
    return test;
  }
  const std::int64_t count = std::ssize(train.indices);
  auto order = Sampler(0, 1, count, {.batch_size = count, .shuffle = true}).next().value_or(Share{}).indices;
  const auto held = std::min<std::int64_t>(count - 1, std::llround(fraction * static_cast<double>(count)));
  train.indices.assign(order.begin() + held, order.end());
  std::ranges::sort(train.indices);
  order.resize(held);
  return {.samples = train.samples, .indices = std::move(order)};
}

}  // namespace

void Scaling::apply(std::span<float> sample) const {
  const std::size_t run = sample.size() / mean.size();
  for (std::size_t part = 0; part < mean.size(); ++part) {
    for (const float centre = mean[part], unit = scale[part]; float& value : sample.subspan(part * run, run))
      value = (value - centre) / unit;
  }
}

void Scaling::undo(std::span<float> sample) const {
  const std::size_t run = sample.size() / mean.size();
  for (std::size_t element = 0; element < sample.size(); ++element)
    sample[element] = sample[element] * scale[element / run] + mean[element / run];
}

Encoding Encoding::without_spellings() const {
  Encoding plain = *this;
  for (std::string& name : plain.classes) name = without_spelling(name);
  return plain;
}

void Encoding::check(const Samples& samples, const ModelPlan& model) const {
  const Array& array = samples.inputs;
  if (array.width() != Array{.shape = shape}.width()) {
    fail(samples.file, " has samples of shape [", join(array.shape), "], but the model's input is [", join(shape), "]");
  }
  const Layer& first = model.layers.front();
  for (std::size_t element = 0; first.kind == Layer::Kind::embedding && element < array.samples * array.width();
       ++element) {
    const double token = array.at(element);
    if (token < 0 || token >= static_cast<double>(first.vocabulary) || token != std::floor(token)) {
      fail(samples.place(static_cast<std::int64_t>(element / array.width())), ": ", token,
           " is not a token number from 0 to ", first.vocabulary - 1, ", as the embedding needs");
    }
  }
}

void Encoding::gather_inputs(const Samples& samples, std::span<const std::int64_t> indices, float* to) const {
  const std::size_t width = samples.inputs.width();
  for (const std::int64_t index : indices) {
    samples.inputs.read(index, to);
    inputs.apply({to, width});
    to += width;
  }
}

std::vector<std::int64_t> Split::parts(const Group& group) const {
  if (!samples->is_partitioned) return {};
  std::vector<std::int64_t> sizes(group.size());
  std::array own = {std::int64_t{std::ssize(indices)}};
  group.all_gather(own, sizes);
  return sizes;
}

std::int64_t Split::size(const Group& group) const {
  const std::vector<std::int64_t> sizes = parts(group);
  return sizes.empty() ? std::ssize(indices) : std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
}

Dataset load_dataset(JobFile& job, const Group& group) {
  const DataPlan& plan = job.data;
  Dataset data;
  Encoding& encoding = data.encoding;
  data.train = whole(read_labelled(plan.train, plan, job.model.task, encoding.columns));
  data.test = plan.test.inputs.empty() ? hold_out(data.train, plan.holdout)
                                       : whole(read_labelled(plan.test, plan, job.model.task, encoding.columns));
  const Group holders = data.train.samples->is_partitioned ? group : init({});
  const Array& inputs = data.train.samples->inputs;
  encoding.shape = plan.shape.empty() ? inputs.shape : plan.shape;
  for (const Split* split : {&data.train, &data.test}) encoding.check(*split->samples, job.model);

  const Shape output = fit_shapes(job.model.layers, encoding.shape);
  const Layer& last = job.model.layers.back();
  if (output.size() != 1)
    fail(last.place, ": the last layer gives shape [", join(output), "], but it must give a flat one");
  job.model.task == Task::classification ? encode_classes(holders, data, last, output[0])
                                         : encode_values(holders, data, last, output[0], plan.standardize);

  if (job.model.layers.front().kind == Layer::Kind::embedding) {
    if (plan.divide_by != 1) fail(plan.place, ": divide_by cannot apply to an embedding's token numbers");
  } else if (plan.standardize) {
    // By column for a table, by channel for an image.
    encoding.inputs =
        measure(holders, data.train.indices, inputs.width(), encoding.shape.size() == 2 ? 1 : encoding.shape[0],
                [&](std::int64_t index, float* to) { inputs.read(index, to); });
  } else {
    encoding.inputs.scale = {static_cast<float>(plan.divide_by)};
  }
  for (const Split* split : {&data.train, &data.test}) {
    if (split->samples->is_partitioned) continue;
    data.checksum = data.checksum * 3 + checksum(split->samples->inputs.bytes) +
                    checksum(as_text(std::as_bytes(std::span(split->targets))));
  }
  return data;
}

}  // namespace covey::trainer
