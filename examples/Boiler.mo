model Boiler "A gas burner heats a boiler's wall, which heats the water that a house draws from it"
  input Real firing(min = 0, max = 1, start = 0.4) "The burner's share of its full power";
  input Real flow_rate(unit = "kg/s", min = 0, start = 0.1);
  output Real supply(unit = "degC", start = 55, fixed = true) "The temperature of the water that leaves";
  output Real wall(unit = "degC", start = 79, fixed = true);
  parameter Real power(unit = "W") = 30000;
  parameter Real conductance(unit = "W/K") = 500;
  parameter Real inlet(unit = "degC") = 26.3;
equation
  15000 * der(wall) = power * firing - conductance * (wall - supply);
  60000 * der(supply) = conductance * (wall - supply) - 4180 * flow_rate * (supply - inlet);
end Boiler;
